//! 4-bit integers with a scale for every 128 columns of a row.

use super::integer::{IntegerCodec, biased, plane};
use super::{Codec, Geometry};
use crate::isa::Simd;

/// Nibbles with 8 added, in the order of [`Mxfp4`](super::integer::Mxfp4). A plane of f32 scales ends a span.
pub(crate) struct Nibbles;

impl Nibbles {
    pub(super) const LEVELS: [i8; 16] = [-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7];
    pub(super) const SCALE_PLANE: usize = 16;
}

impl IntegerCodec for Nibbles {
    const GEOMETRY: Geometry = Codec::Grouped4.geometry();
    const LIMIT: u8 = 8;
    const SCALED: bool = true;
    type Shared<S: Simd> = ();

    #[inline(always)]
    fn begin<S: Simd>(_: S, _: &[u8], _: usize) {}

    #[inline(always)]
    fn pair<S: Simd>(s: S, (): (), span: &[u8], block: usize, pair: usize) -> [S::I32; 2] {
        let codes = plane(s, span, 4 * block + pair);
        if S::UNSIGNED_LIMIT >= Self::LIMIT {
            return [s.mask(codes, 0x0F0F_0F0F), s.mask(s.shift_right(codes, 4), 0x0F0F_0F0F)];
        }
        let table = &const { biased::<S, 16>(Self::LEVELS, Self::LIMIT) };
        [s.lookup16(table, codes, false), s.lookup16(table, codes, true)]
    }

    #[inline(always)]
    fn scale<S: Simd>(s: S, span: &[u8], _: usize) -> S::F32 {
        s.with_bits(plane(s, span, Self::SCALE_PLANE))
    }
}

/// Reorders the nibbles 01234567 into 04152637, by two exchanges.
#[inline]
pub(super) fn shuffle(word: [u8; 4]) -> [u8; 4] {
    let mut word = u32::from_le_bytes(word);
    for (distance, mask) in [(8, 0x0000_FF00), (4, 0x00F0_00F0)] {
        let exchanged = (word ^ (word >> distance)) & mask;
        word ^= exchanged | (exchanged << distance);
    }
    word.to_le_bytes()
}
