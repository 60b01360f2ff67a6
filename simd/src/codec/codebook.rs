//! Residual vector quantisation, as in WASTE's experts: a *run* of eight weights is its row's scale times the
//! sum of one entry from the book of each *stage*.
//!
//! ```text
//! [an f32 step for each level] [level 0, sliced] [level 0] [level 1] … [panels] [an f32 scale a row]
//! level    [stage][256 entries][8 bytes]
//! sliced   [stage][8 columns][256 entries]
//! block    a plane for each byte of a code, with that byte of each row's four runs
//! ```
//!
//! The books are split into *levels* of bytes, each of which rounds what those before it left over. Within a
//! level, the stages add up to 128 plus a signed byte and never carry, so a block decodes with integer sums
//! into what the integer kernels multiply. Fast products take one level, and exact ones all.

use super::integer::{BYTE_BLOCK, IntegerCodec, bias, plane};
use super::{BLOCK_COLUMNS, Geometry, PLANE_BYTES};
use crate::input::Grouping;
use crate::isa::{Simd, unroll};

/// The weights that share a code.
pub const RUN: usize = 8;
pub(super) const ENTRIES: usize = 256;
pub(super) const BOOK_BYTES: usize = ENTRIES * RUN;
const SPAN_BLOCKS: usize = 4;

/// How a run picks its entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// A byte for each of one to [`Code::MAX_STAGES`] stages.
    Bytes(u8),
    /// Six bits for each of four stages, lowest first, in three bytes.
    Packed,
}

impl Code {
    /// The most stages.
    pub const MAX_STAGES: usize = 8;

    /// The entries that add up to a run.
    pub const fn stages(self) -> usize {
        match self {
            Self::Bytes(stages) => stages as usize,
            Self::Packed => 4,
        }
    }

    /// The size of a run's code.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bytes(stages) => stages as usize,
            Self::Packed => 3,
        }
    }

    /// The size of the books at the front of a matrix.
    pub const fn books_bytes(self) -> usize {
        self.level_offset(self.levels())
    }

    /// Each level is `254 / stages - 1` times finer than the one before, and these reach f32's precision.
    pub(crate) const fn levels(self) -> usize {
        if self.stages() <= 4 { 4 } else { 5 }
    }

    pub(super) const fn level_offset(self, level: usize) -> usize {
        PLANE_BYTES + (1 + level) * self.stages() * BOOK_BYTES
    }

    pub(crate) const fn geometry(self) -> Geometry {
        let span_bytes = SPAN_BLOCKS * self.bytes() * PLANE_BYTES;
        Geometry { lead_bytes: self.books_bytes(), span_bytes, ..Summed::GEOMETRY }
    }
}

/// One level of a matrix's books.
#[derive(Clone, Copy)]
pub(crate) struct Level<'a> {
    code: Code,
    /// What a unit of its bytes is worth.
    pub(crate) step: f32,
    books: &'a [[[u8; RUN]; ENTRIES]],
    sliced: Option<&'a [[[u8; ENTRIES]; RUN]]>,
}

impl<'a> Level<'a> {
    pub(crate) fn of(code: Code, matrix: &'a [u8], level: usize) -> Self {
        let books = &matrix[code.level_offset(level)..code.level_offset(level + 1)];
        let sliced = &matrix[PLANE_BYTES..code.level_offset(0)];
        Self {
            code,
            step: f32::from_le_bytes(matrix.as_chunks().0[level]),
            books: books.as_chunks().0.as_chunks().0,
            sliced: (level == 0).then_some(sliced.as_chunks().0.as_chunks().0),
        }
    }

    /// Decodes one vector's lanes of `span` into the blocks of a [`Summed`] span. Both start at the first lane.
    #[inline(always)]
    pub(crate) fn decode<S: Simd>(&self, s: S, span: &[u8], out: &mut [u8]) {
        let mut unpacked;
        let indices = match self.code {
            Code::Bytes(_) => span,
            Code::Packed => {
                unpacked = [0; SPAN_BLOCKS * 4 * PLANE_BYTES];
                unpack(s, span, &mut unpacked);
                &unpacked
            }
        };
        match self.sliced {
            Some(sliced) if S::HAS_LOOKUP256 => sum_by_column(s, sliced, indices, out),
            _ => sum_by_run(self.books, indices, S::LANES, out),
        }
    }
}

/// Gives each stage a plane. Its books repeat every 64 entries, so the top two bits of an index may be anything.
#[inline(always)]
fn unpack<S: Simd>(s: S, span: &[u8], out: &mut [u8]) {
    for block in 0..SPAN_BLOCKS {
        let (a, b, c) =
            (plane(s, span, 3 * block), plane(s, span, 3 * block + 1), plane(s, span, 3 * block + 2));
        let second = s.xor(s.mask(s.shift_right(a, 6), 0x0303_0303), s.mask(s.shift_left(b, 2), 0xFCFC_FCFC));
        let third = s.xor(s.mask(s.shift_right(b, 4), 0x0F0F_0F0F), s.mask(s.shift_left(c, 4), 0xF0F0_F0F0));
        for (stage, indices) in [a, second, third, s.shift_right(c, 2)].into_iter().enumerate() {
            s.store_bytes(indices, &mut out[(4 * block + stage) * PLANE_BYTES..]);
        }
    }
}

/// Looks up one column of 64 runs at a time. Two blocks share each load of a table.
#[inline(always)]
fn sum_by_column<S: Simd>(s: S, sliced: &[[[u8; ENTRIES]; RUN]], indices: &[u8], out: &mut [u8]) {
    for first in [0, 2] {
        let mut sums = [[s.splat_int(0); RUN]; 2];
        for (stage, book) in sliced.iter().enumerate() {
            let at = first * sliced.len() + stage;
            let indices = [plane(s, indices, at), plane(s, indices, at + sliced.len())];
            unroll!(for column in [0, 1, 2, 3, 4, 5, 6, 7] {
                for block in 0..2 {
                    let bytes = s.lookup256(&book[column], indices[block]);
                    sums[block][column] = s.add_int(sums[block][column], bytes);
                }
            });
        }
        let out = &mut out[first * BYTE_BLOCK..][..2 * BYTE_BLOCK - PLANE_BYTES + 4 * S::LANES];
        unroll!(for quarter in [0, 1, 2, 3] {
            let (block, half) = (quarter / 2, quarter % 2);
            let runs = transpose_bytes(s, sums[block].as_chunks().0[half]);
            for run in 0..4 {
                s.store_bytes(runs[run], &mut out[block * BYTE_BLOCK + (2 * run + half) * PLANE_BYTES..]);
            }
        });
    }
}

/// Transposes the four bytes of each lane across four vectors.
#[inline(always)]
fn transpose_bytes<S: Simd>(s: S, mut words: [S::I32; 4]) -> [S::I32; 4] {
    unroll!(for step in [0, 1, 2, 3] {
        let (low, high, bits, mask) =
            [(0, 1, 8, 0x00FF_00FF), (2, 3, 8, 0x00FF_00FF), (0, 2, 16, 0xFFFF), (1, 3, 16, 0xFFFF)][step];
        let (a, b) = (words[low], words[high]);
        words[low] = s.xor(s.mask(a, mask), s.mask(s.shift_left(b, bits), !mask));
        words[high] = s.xor(s.mask(s.shift_right(a, bits), mask), s.mask(b, !mask));
    });
    words
}

/// Looks up a whole run at a time, as one integer. Not inlined, since compilers would turn it into slower gathers.
#[inline(never)]
fn sum_by_run(books: &[[[u8; RUN]; ENTRIES]], indices: &[u8], lanes: usize, out: &mut [u8]) {
    #[inline(always)]
    fn sum(books: &[[[u8; RUN]; ENTRIES]], indices: &[u8], lanes: usize, out: &mut [u8]) {
        const WORDS: usize = PLANE_BYTES / 4;
        let (indices, out) = (indices.as_chunks::<4>().0, out.as_chunks_mut::<4>().0);
        for block in 0..SPAN_BLOCKS {
            for lane in 0..lanes {
                let indices = &indices[block * books.len() * WORDS + lane..][..=(books.len() - 1) * WORDS];
                let out = &mut out[block * 8 * WORDS + lane..][..=7 * WORDS];
                for run in 0..4 {
                    let entry = |stage: usize| books[stage][usize::from(indices[stage * WORDS][run])];
                    let sum = (0..books.len()).map(entry).map(u64::from_le_bytes).fold(0, u64::wrapping_add);
                    out[2 * run * WORDS] = (sum as u32).to_le_bytes();
                    out[(2 * run + 1) * WORDS] = ((sum >> 32) as u32).to_le_bytes();
                }
            }
        }
    }
    // The usual lengths get unrolled copies.
    match books.len() {
        2 => sum(&books[..2], indices, lanes, out),
        3 => sum(&books[..3], indices, lanes, out),
        4 => sum(&books[..4], indices, lanes, out),
        _ => sum(books, indices, lanes, out),
    }
}

/// A decoded span: four blocks of bytes with 128 added, then a plane of f32 scales.
pub(crate) struct Summed;

impl Summed {
    pub(crate) const SCALES_AT: usize = SPAN_BLOCKS * BYTE_BLOCK;
    pub(crate) const BYTES: usize = Self::SCALES_AT + PLANE_BYTES;
}

impl IntegerCodec for Summed {
    const GEOMETRY: Geometry = Geometry {
        lead_bytes: 0,
        span_columns: SPAN_BLOCKS * BLOCK_COLUMNS,
        span_bytes: Self::BYTES,
        grouping: Grouping::Plain64,
    };
    const LIMIT: u8 = 128;
    const SCALED: bool = true;
    type Shared<S: Simd> = ();

    #[inline(always)]
    fn begin<S: Simd>(_: S, _: &[u8], _: usize) {}

    #[inline(always)]
    fn pair<S: Simd>(s: S, (): (), span: &[u8], block: usize, pair: usize) -> [S::I32; 2] {
        let excess = s.splat_int(u32::from_le_bytes([128 - bias::<S>(Self::LIMIT); 4]));
        [
            s.xor(plane(s, span, 8 * block + 2 * pair), excess),
            s.xor(plane(s, span, 8 * block + 2 * pair + 1), excess),
        ]
    }

    #[inline(always)]
    fn scale<S: Simd>(s: S, span: &[u8], _: usize) -> S::F32 {
        s.with_bits(s.load_bytes(&span[Self::SCALES_AT..]))
    }
}
