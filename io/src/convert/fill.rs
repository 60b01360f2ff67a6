//! Computes records from a checkpoint.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use wastenot_core::config::Config;
use wastenot_core::host::RecordId;
use wastenot_core::layout::{Content, Factors, Part, Piece, Strip, Vector};
use wastenot_simd::{Codec, Isa, PANEL_ROWS, encode, encode_scratch_len, repack_mxfp4};

use super::names::Origin;
use super::published::{MXFP4_GROUP, Published};
use super::records::{Pieces, rotation_factors, store_embeddings, store_floats};
use super::{ConvertError, StoredModel};
use crate::checkpoint::{Checkpoint, CheckpointError, Fetcher};
use crate::sync::{Mutex, lock};

/// Embeddings are stored in small records, and fetched in windows of about this size.
const EMBEDDING_WINDOW_BYTES: usize = 8 << 20;
/// The encoder sums the squares of a row in f32.
const MAX_ENCODED_WEIGHT: f32 = 1e12;

type Result<T> = std::result::Result<T, CheckpointError>;

/// What the converting threads share.
pub(super) struct Recipe<'a> {
    checkpoint: &'a Checkpoint<'a>,
    model: &'a StoredModel,
    isa: Isa,
    pieces: Pieces,
    factors: Mutex<HashMap<Vector, Arc<[f32]>>>,
    /// Two, so that a thread that is still in one window does not push out the next.
    embedding_windows: [Mutex<(Range<usize>, Fetcher)>; 2],
}

/// One thread's buffers. Each grows to its largest use.
#[derive(Default)]
struct Buffers {
    fetcher: Fetcher,
    weights: Vec<f32>,
    scratch: Vec<f32>,
}

pub(crate) fn front(buffer: &mut Vec<f32>, len: usize) -> &mut [f32] {
    if buffer.len() < len {
        *buffer = vec![0.0; len];
    }
    &mut buffer[..len]
}

/// The rows that a strip takes from one block of its matrix.
pub(crate) struct Run {
    block: usize,
    /// Counted from the block's start.
    rows: Range<usize>,
    /// Where they start in the strip.
    pub strip_row: usize,
}

pub(crate) fn runs(strip: &Strip) -> impl Iterator<Item = Run> {
    let stride = strip.block_rows.next_multiple_of(PANEL_ROWS);
    let (start, end) = (strip.first_row, strip.first_row + strip.shape.rows);
    (start / stride..end.div_ceil(stride)).map(move |block| {
        let base = block * stride;
        let rows = start.saturating_sub(base)..strip.block_rows.min(end - base);
        Run { block, strip_row: base + rows.start - start, rows }
    })
}

impl Run {
    /// The published rows that hold it. Those of a transposed block are its columns, so it takes them all.
    pub(crate) fn source_rows(&self, strip: &Strip, origin: &Origin) -> Range<usize> {
        let base = origin.first_row + self.block * origin.block_stride;
        let rows = if is_transposed(strip) { &(0..strip.shape.columns) } else { &self.rows };
        base + rows.start..base + rows.end
    }
}

pub(crate) fn is_transposed(strip: &Strip) -> bool {
    strip.tensor.part == Part::LatentKeys
}

/// Fills `weights` with a strip's rows. `decode` fills a slice with published rows, from the given one on.
pub(crate) fn gather<E>(
    strip: &Strip,
    origin: &Origin,
    weights: &mut [f32],
    scratch: &mut Vec<f32>,
    mut decode: impl FnMut(usize, &mut [f32]) -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let shape = strip.shape;
    if strip.blocks > 1 {
        weights.fill(0.0);
    }
    for run in runs(strip) {
        let source_rows = run.source_rows(strip, origin);
        let weights = &mut weights[run.strip_row * shape.columns..][..run.rows.len() * shape.columns];
        if is_transposed(strip) {
            let block = front(scratch, source_rows.len() * origin.columns);
            decode(source_rows.start, block)?;
            let transposed = run.rows.flat_map(|row| block[row..].iter().step_by(origin.columns));
            weights.iter_mut().zip(transposed).for_each(|(weight, value)| *weight = *value);
        } else {
            decode(source_rows.start, weights)?;
        }
    }
    Ok(())
}

/// Stores a small tensor's published `values`, with a convolution's taps transposed.
pub(crate) fn store_vector(part: Part, config: &Config, values: &[f32], out: &mut [u8]) {
    let taps = match (part, &config.kda) {
        (Part::QueryTaps | Part::KeyTaps | Part::ValueTaps, Some(kda)) => kda.taps,
        _ => 1,
    };
    store_floats((0..taps).flat_map(|tap| values[tap..].iter().step_by(taps).copied()), out);
}

impl<'a> Recipe<'a> {
    pub(super) fn new(checkpoint: &'a Checkpoint<'a>, model: &'a StoredModel, isa: Isa) -> Self {
        let pieces = Pieces::of(&model.layout);
        Self {
            checkpoint,
            model,
            isa,
            pieces,
            factors: Mutex::default(),
            embedding_windows: Default::default(),
        }
    }

    /// A bound on one thread's memory: a record as published and as stored, and two f32 copies of a strip.
    pub(super) fn thread_bytes(&self) -> usize {
        let bytes = |piece: &Piece| match piece.content {
            Content::Strip(Strip { shape, .. }) => size_of::<f32>() * shape.rows * shape.columns,
            _ => piece.bytes,
        };
        let record_bytes = |pieces: &[Piece]| {
            let held: usize = pieces.iter().map(|piece| bytes(piece) + piece.bytes).sum();
            held + 2 * pieces.iter().map(bytes).max().unwrap_or(0)
        };
        self.pieces.records().map(record_bytes).max().unwrap_or(0)
    }

    pub(super) fn new_fill(
        &self,
    ) -> impl FnMut(RecordId, &mut [u8]) -> std::result::Result<(), ConvertError> {
        let mut buffers = Buffers::default();
        move |record, out| Ok(self.fill(self.pieces.in_record(record), &mut buffers, out)?)
    }

    fn fill(&self, pieces: &[Piece], buffers: &mut Buffers, out: &mut [u8]) -> Result<()> {
        // All that the record needs is fetched at once, so that neighbours in a shard come in one read.
        let (mut tensors, mut spans) = (Vec::new(), Vec::new());
        for piece in pieces {
            let origin = Origin::of(piece, &self.model.config);
            let tensor = origin.map(|origin| Published::find(self.checkpoint, origin)).transpose()?;
            match (&tensor, piece.content) {
                (Some(tensor), Content::Vector(_)) => tensor.want(0..1, &mut spans),
                (Some(tensor), Content::Strip(strip)) => {
                    let rows = runs(&strip).map(|run| run.source_rows(&strip, &tensor.origin));
                    tensor.want(
                        rows.reduce(|first, last| first.start..last.end).unwrap_or_default(),
                        &mut spans,
                    );
                }
                _ => {}
            }
            tensors.push(tensor);
        }
        buffers.fetcher.fetch(self.checkpoint, spans)?;
        for (piece, tensor) in pieces.iter().zip(&tensors) {
            let out = &mut out[piece.offset_bytes..][..piece.bytes];
            match (piece.content, tensor) {
                (Content::Factors(factors), _) => store_floats(self.factors(factors)?.iter().copied(), out),
                (Content::Vector(role), Some(tensor)) => self.vector(role.part, tensor, buffers, out)?,
                (Content::Embeddings { first, count }, Some(tensor)) => {
                    self.embeddings(first..first + count, tensor, buffers, out)?;
                }
                (Content::Strip(strip), Some(tensor)) if strip.shape.codec == Codec::Mxfp4 => {
                    repack(&strip, tensor, &buffers.fetcher, out)?;
                }
                (Content::Strip(strip), Some(tensor)) => self.strip(&strip, tensor, buffers, out)?,
                (_, None) => unreachable!("only factors have no origin"),
            }
        }
        Ok(())
    }

    fn factors(&self, Factors { vector, norm }: Factors) -> Result<Arc<[f32]>> {
        if let Some(factors) = lock(&self.factors).get(&vector) {
            return Ok(factors.clone());
        }
        let mut gains = vec![1.0; vector.len];
        if let Some(norm) = norm {
            let norm =
                Published::find(self.checkpoint, Origin::of_vector(norm, vector.len, &self.model.config))?;
            let mut fetcher = Fetcher::default();
            norm.fetch(self.checkpoint, 0..1, &mut fetcher)?;
            norm.decode(&fetcher, 0, f32::MAX, &mut gains)?;
        }
        let factors: Arc<[f32]> = rotation_factors(vector, &gains).collect();
        lock(&self.factors).insert(vector, factors.clone());
        Ok(factors)
    }

    fn vector(&self, part: Part, tensor: &Published, buffers: &mut Buffers, out: &mut [u8]) -> Result<()> {
        let values = front(&mut buffers.weights, tensor.origin.columns);
        tensor.decode(&buffers.fetcher, 0, f32::MAX, values)?;
        store_vector(part, &self.model.layout.config, values, out);
        Ok(())
    }

    fn embeddings(
        &self,
        rows: Range<usize>,
        tensor: &Published,
        buffers: &mut Buffers,
        out: &mut [u8],
    ) -> Result<()> {
        let (layout, columns) = (&self.model.layout, tensor.origin.columns);
        let weight_bytes = layout.codecs.embeddings as usize;
        let window_rows = EMBEDDING_WINDOW_BYTES.div_ceil(columns * weight_bytes);
        let values = front(&mut buffers.weights, rows.len() * columns);
        for (row, values) in rows.zip(values.chunks_mut(columns)) {
            let (held, fetcher) = &mut *lock(&self.embedding_windows[row / window_rows % 2]);
            if !held.contains(&row) {
                let start = row - row % window_rows;
                let window = start..layout.config.vocabulary.min(start + window_rows);
                *held = 0..0;
                tensor.fetch(self.checkpoint, window.clone(), fetcher)?;
                *held = window;
            }
            tensor.decode(fetcher, row, f32::MAX, values)?;
        }
        store_embeddings(values.iter().copied(), layout.codecs.embeddings, out);
        Ok(())
    }

    fn strip(&self, strip: &Strip, tensor: &Published, buffers: &mut Buffers, out: &mut [u8]) -> Result<()> {
        let (shape, origin) = (strip.shape, &tensor.origin);
        let limit = if shape.codec.is_rotated() { MAX_ENCODED_WEIGHT } else { f32::MAX };
        let weights = front(&mut buffers.weights, shape.rows * shape.columns);
        gather(strip, origin, weights, &mut buffers.scratch, |row, out| {
            tensor.decode(&buffers.fetcher, row, limit, out)
        })?;
        let factors = strip.factors.map(|factors| self.factors(factors)).transpose()?.unwrap_or_default();
        encode(
            self.isa,
            shape,
            weights,
            &factors,
            front(&mut buffers.scratch, encode_scratch_len(shape)),
            out,
        );
        Ok(())
    }
}

fn repack(strip: &Strip, tensor: &Published, fetcher: &Fetcher, out: &mut [u8]) -> Result<()> {
    let (rows, columns) = (strip.shape.rows, strip.shape.columns);
    let (mut codes, mut exponents) = (vec![0; rows * columns / 2], vec![0; rows * columns / MXFP4_GROUP]);
    for run in runs(strip) {
        let (run_codes, run_exponents) = tensor.packed(fetcher, run.source_rows(strip, &tensor.origin))?;
        let weights_before = run.strip_row * columns;
        codes[weights_before / 2..][..run_codes.len()].copy_from_slice(run_codes);
        exponents[weights_before / MXFP4_GROUP..][..run_exponents.len()].copy_from_slice(run_exponents);
    }
    repack_mxfp4(rows, columns, &codes, &exponents, out);
    Ok(())
}
