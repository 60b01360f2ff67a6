//! Puts weights that others have quantised into our layouts, a few rows at a time.
//!
//! Padding is left as it is, since it only meets zeros or goes to outputs that nobody stores.

pub use super::codebook::RUN;
use super::codebook::{BOOK_BYTES, Code, ENTRIES};
use super::nibbles::shuffle;
use super::{Codec, PANEL_ROWS, PLANE_BYTES, Shape};
use crate::Isa;
use crate::isa::dispatch;

/// The rows whose codes come together.
pub const BAND_ROWS: usize = 64;

/// Writes a row of [`Codec::Grouped8`] from signed bytes, or of [`Codec::Grouped4`] from nibbles with 8 added,
/// low one first. `values` has 64 bytes for each span, and `scale` is asked for the first column of each.
#[inline]
pub fn grouped_row(shape: Shape, row: usize, values: &[u8], scale: impl Fn(usize) -> f32, matrix: &mut [u8]) {
    assert!(matches!(shape.codec, Codec::Grouped4 | Codec::Grouped8));
    let (geometry, lane) = (shape.codec.geometry(), row % PANEL_ROWS);
    let panel = &mut matrix[shape.lane_offset(row - lane)..][..shape.panel_bytes()];
    let spans = panel.as_chunks_mut::<4>().0.as_chunks_mut::<PANEL_ROWS>().0.as_chunks_mut::<17>().0;
    let values = &values.as_chunks::<4>().0.as_chunks::<16>().0[..spans.len()];
    for (index, (planes, &words)) in spans.iter_mut().zip(values).enumerate() {
        let words = if shape.codec == Codec::Grouped4 { words.map(shuffle) } else { words };
        planes.iter_mut().zip(words).for_each(|(plane, word)| plane[lane] = word);
        planes[super::nibbles::Nibbles::SCALE_PLANE][lane] =
            scale(index * geometry.span_columns).to_le_bytes();
    }
}

/// Writes the first [`Code::books_bytes`] of a matrix from finite `entries`, `[stage][entry]`.
pub fn books(code: Code, entries: &[[f32; RUN]], matrix: &mut [u8]) {
    let (stages, per_stage) = (code.stages(), entries.len() / code.stages());
    let period = if code == Code::Packed { 64 } else { ENTRIES };
    assert!(stages <= Code::MAX_STAGES && per_stage <= period && entries.len() == stages * per_stage);
    matrix[..PLANE_BYTES].fill(0);
    for level in 0..code.levels() {
        // What the earlier levels leave of a weight.
        let steps: [f64; 8] = core::array::from_fn(|at| f32::from_le_bytes(matrix.as_chunks().0[at]).into());
        let units = |value: f64, step: f64| if step > 0.0 { libm::round(value / step) } else { 0.0 };
        let rest = |stage: usize, entry: usize, column: usize| {
            let value = if entry < per_stage { entries[stage * per_stage + entry][column] } else { 0.0 };
            steps[..level].iter().fold(f64::from(value), |rest, &step| rest - step * units(rest, step))
        };
        let mut largest = [[0.0; Code::MAX_STAGES]; RUN];
        for (column, stage) in (0..RUN).flat_map(|column| (0..stages).map(move |stage| (column, stage))) {
            largest[column][stage] =
                (0..per_stage).map(|entry| rest(stage, entry, column).abs()).fold(0.0, f64::max);
        }
        // Rounding adds up to a half for each stage, and the sum must stay within ±127.
        let reach = largest.iter().map(|stages| stages.iter().sum()).fold(0.0, f64::max);
        let step = ((reach / (127.0 - stages as f64 / 2.0)) as f32).max(f32::MIN_POSITIVE);
        matrix[4 * level..][..4].copy_from_slice(&step.to_le_bytes());
        for (column, largest) in largest.iter().enumerate() {
            let mut offsets = largest.map(|value| units(value, step.into()));
            offsets[0] += 128.0 - offsets.iter().sum::<f64>();
            for (stage, entry) in (0..stages).flat_map(|stage| (0..ENTRIES).map(move |entry| (stage, entry)))
            {
                let byte = (units(rest(stage, entry % period, column), step.into()) + offsets[stage]) as u8;
                matrix[code.level_offset(level) + stage * BOOK_BYTES + entry * RUN + column] = byte;
                if level == 0 {
                    matrix[PLANE_BYTES + stage * BOOK_BYTES + column * ENTRIES + entry] = byte;
                }
            }
        }
    }
}

/// Writes the codes of the rows from `BAND_ROWS · band` on, given as `[run][row][byte]` for a whole band.
pub fn codes(isa: Isa, shape: Shape, band: usize, codes: &[u8], matrix: &mut [u8]) {
    let Codec::Codebook(code) = shape.codec else { panic!("{:?} has no codes", shape.codec) };
    assert_eq!(codes.len(), shape.columns.div_ceil(RUN) * BAND_ROWS * code.bytes());
    let start = code.books_bytes() + shape.lane_offset(band * BAND_ROWS);
    let panels = &mut matrix
        [start..shape.row_scales_offset().min(start + BAND_ROWS / PANEL_ROWS * shape.panel_bytes())];
    // With a constant width, the compiler moves the bytes with the vectors of each instruction set.
    dispatch!(isa, |_s| match code.bytes() {
        2 => regroup(2, codes, shape.panel_bytes(), panels),
        3 => regroup(3, codes, shape.panel_bytes(), panels),
        width => regroup(width, codes, shape.panel_bytes(), panels),
    });
}

#[inline(always)]
fn regroup(width: usize, codes: &[u8], panel_bytes: usize, panels: &mut [u8]) {
    let run_bytes = BAND_ROWS * width;
    let mut words = [[0u32; BAND_ROWS]; Code::MAX_STAGES];
    for (block, codes) in codes.chunks(4 * run_bytes).enumerate() {
        let run = |run: usize| &codes[(run * run_bytes).min(codes.len() - run_bytes)..][..run_bytes];
        let (a, b, c, d) = (run(0), run(1), run(2), run(3));
        for row in 0..BAND_ROWS {
            for byte in 0..width {
                let at = row * width + byte;
                words[byte][row] = u32::from_le_bytes([a[at], b[at], c[at], d[at]]).to_le();
            }
        }
        for (index, panel) in panels.chunks_exact_mut(panel_bytes).enumerate() {
            for byte in 0..width {
                let plane = bytemuck::cast_slice(&words[byte][index * PANEL_ROWS..][..PANEL_ROWS]);
                panel[(block * width + byte) * PLANE_BYTES..][..PLANE_BYTES].copy_from_slice(plane);
            }
        }
    }
}

/// Where a [`Codec::Codebook`] matrix keeps the little-endian f32 scale of each row.
pub fn row_scales(shape: Shape, matrix: &mut [u8]) -> &mut [[u8; 4]] {
    &mut matrix[shape.row_scales_offset()..shape.bytes()].as_chunks_mut().0[..shape.rows]
}
