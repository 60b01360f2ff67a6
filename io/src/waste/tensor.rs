//! A tensor of `trunk.bin`: rows of floats, or of integers whose f16 scales lie elsewhere in the file.

use std::ops::Range;

use half::f16;
use wastenot_core::host::ReadError;
use wastenot_simd::{Codec, Shape, repack};

use super::WeightFile;
use super::manifest::TensorEntry;
use super::window::Window;

const DEFAULT_GROUP: usize = 128;
const MAX_GROUP: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    F32,
    /// Signed bytes.
    Q8,
    /// Nibbles with 8 added.
    Q4,
    /// Three bits with 4 added, and a spare byte after each row.
    Q3,
}

#[derive(Clone, Copy)]
pub(super) struct Tensor {
    format: Format,
    /// The product of all axes but the last.
    rows: usize,
    columns: usize,
    group: usize,
    row_bytes: usize,
    /// The size of a row's scales.
    scale_bytes: usize,
    offset_bytes: u64,
    scales_offset_bytes: u64,
    /// Where the later of its values and its scales ends.
    pub end_bytes: u64,
}

/// Reads rows. Its buffers grow to their largest use.
pub(super) struct Reader<'a> {
    pub file: &'a WeightFile,
    pub window: &'a mut Window,
    pub scales: &'a mut Vec<u8>,
    pub row: &'a mut Vec<u8>,
}

impl Tensor {
    /// Fails with what is wrong with the entry.
    pub(super) fn of(entry: &TensorEntry) -> Result<Self, String> {
        let format = match entry.fmt {
            0 => Format::F32,
            2 => Format::Q8,
            3 => Format::Q4,
            7 => Format::Q3,
            other => return Err(format!("has the unknown format {other}")),
        };
        Self::measure(entry, format)
            .ok_or_else(|| "has a shape, group, offsets and size that do not agree".into())
    }

    fn measure(entry: &TensorEntry, format: Format) -> Option<Self> {
        let (&columns, others) = entry.shape.split_last().filter(|_| !entry.shape.contains(&0))?;
        let rows = others.iter().try_fold(1usize, |rows, &axis| rows.checked_mul(axis))?;
        let (group, scales_offset_bytes) = match format {
            Format::F32 => (1, 0),
            _ => (entry.group.unwrap_or(DEFAULT_GROUP), entry.scale_off?),
        };
        let padded = columns.checked_next_multiple_of(group).filter(|_| group <= MAX_GROUP)?;
        // This bounds every product below.
        padded.checked_mul(rows)?.checked_mul(8)?;
        let (row_bytes, scale_bytes) = match format {
            Format::F32 => (4 * columns, 0),
            Format::Q8 => (padded, 2 * padded / group),
            Format::Q4 => (padded.is_multiple_of(2).then_some(padded / 2)?, 2 * padded / group),
            Format::Q3 => ((3 * padded).div_ceil(8) + 1, 2 * padded / group),
        };
        let (values, scales) = ((rows * row_bytes) as u64, (rows * scale_bytes) as u64);
        let end_bytes = entry.off.checked_add(values)?.max(scales_offset_bytes.checked_add(scales)?);
        let offset_bytes = entry.off;
        (entry.bytes == values + scales).then_some(Self {
            format,
            rows,
            columns,
            group,
            row_bytes,
            scale_bytes,
            offset_bytes,
            scales_offset_bytes,
            end_bytes,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.rows * self.columns
    }

    /// The smallest codec that loses nothing of a matrix with these `columns`.
    pub(super) fn codec(&self, columns: usize) -> Codec {
        match self.format {
            _ if columns != self.columns => Codec::F32,
            Format::Q4 | Format::Q3 if self.group.is_multiple_of(128) => Codec::Grouped4,
            Format::Q8 | Format::Q4 | Format::Q3 if self.group.is_multiple_of(64) => Codec::Grouped8,
            _ => Codec::F32,
        }
    }

    /// The integer at `column` of a quantised row.
    #[inline]
    fn level(&self, row: &[u8], column: usize) -> i8 {
        match self.format {
            Format::F32 | Format::Q8 => row[column] as i8,
            Format::Q4 => (row[column / 2] >> (column % 2 * 4) & 15) as i8 - 8,
            Format::Q3 => {
                let (byte, bit) = (3 * column / 8, 3 * column % 8);
                (u16::from_le_bytes([row[byte], row[byte + 1]]) >> bit & 7) as i8 - 4
            }
        }
    }
}

fn scale(scales: &[u8], group: usize) -> f32 {
    f16::from_le_bytes(scales.as_chunks().0[group]).to_f32()
}

/// Turns eight 3-bit values with 4 added into eight nibbles with 8 added.
fn widen_triples([a, b, c]: [u8; 3]) -> [u8; 4] {
    let word = u32::from_le_bytes([a, b, c, 0]);
    let word = (word & 0xFFF) | (word << 4 & 0x0FFF_0000);
    let word = (word & 0x003F_003F) | (word << 2 & 0x3F00_3F00);
    ((word & 0x0707_0707) + (word << 1 & 0x7070_7070) + 0x4444_4444).to_le_bytes()
}

impl Reader<'_> {
    /// Calls `visit` with the count, the values and the scales of each row, and with a spare buffer.
    fn each_row(
        &mut self,
        tensor: &Tensor,
        rows: Range<usize>,
        mut visit: impl FnMut(usize, &[u8], &[u8], &mut Vec<u8>),
    ) -> Result<(), ReadError> {
        self.scales.clear();
        if tensor.scale_bytes > 0 {
            let start = tensor.scales_offset_bytes + (rows.start * tensor.scale_bytes) as u64;
            let mut view = self.window.until(self.file, start);
            self.scales.extend_from_slice(view.get(start, rows.len() * tensor.scale_bytes)?);
        }
        let offset = |row: usize| tensor.offset_bytes + (row * tensor.row_bytes) as u64;
        let mut view = self.window.until(self.file, offset(rows.end));
        for (index, row) in rows.enumerate() {
            let values = view.get(offset(row), tensor.row_bytes)?;
            visit(index, values, &self.scales[index * tensor.scale_bytes..], self.row);
        }
        Ok(())
    }

    /// Fills `out` with the flattened tensor from `start` on, where a row starts.
    pub(super) fn floats(&mut self, tensor: &Tensor, start: usize, out: &mut [f32]) -> Result<(), ReadError> {
        let rows = start / tensor.columns..(start + out.len()).div_ceil(tensor.columns);
        self.each_row(tensor, rows, |index, values, scales, _| {
            let out = out.chunks_mut(tensor.columns).nth(index).unwrap_or_default();
            if tensor.format == Format::F32 {
                out.iter_mut()
                    .zip(values.as_chunks().0)
                    .for_each(|(out, &value)| *out = f32::from_le_bytes(value));
                return;
            }
            for (group, out) in out.chunks_mut(tensor.group).enumerate() {
                let (scale, columns) = (scale(scales, group), group * tensor.group..);
                out.iter_mut()
                    .zip(columns)
                    .for_each(|(out, column)| *out = scale * f32::from(tensor.level(values, column)));
            }
        })
    }

    /// Puts `rows` into a matrix from `first_row` on. Its codec is grouped, and can hold [`Tensor::codec`].
    pub(super) fn grouped(
        &mut self,
        tensor: &Tensor,
        rows: Range<usize>,
        (shape, first_row): (Shape, usize),
        matrix: &mut [u8],
    ) -> Result<(), ReadError> {
        self.each_row(tensor, rows, |index, stored, scales, spare| {
            spare.clear();
            let values = match (tensor.format, shape.codec) {
                (Format::Q4, Codec::Grouped4) | (Format::Q8, _) => stored,
                (Format::Q3, Codec::Grouped4) => {
                    spare.extend(stored.as_chunks().0.iter().flat_map(|&triples| widen_triples(triples)));
                    spare
                }
                _ => {
                    let columns = 0..tensor.columns.next_multiple_of(tensor.group);
                    spare.extend(columns.map(|column| tensor.level(stored, column) as u8));
                    spare
                }
            };
            repack::grouped_row(
                shape,
                first_row + index,
                values,
                |column| scale(scales, column / tensor.group),
                matrix,
            );
        })
    }
}
