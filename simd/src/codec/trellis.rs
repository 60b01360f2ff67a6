//! Trellis-coded quantisation (Marcellin and Fischer) on Ungerboeck's 64-state code.
//!
//! A weight of `BITS` bits is `LEVELS[4·raw + 2·c1 + c0]`. It stores `raw` and one path bit `u`:
//!
//! ```text
//! c1[t] = u[t] ^ u[t−1] ^ u[t−6]        c0[t] = u[t−2] ^ u[t−4]
//! ```
//!
//! `t` counts blocks in storage order through the whole matrix, after a lead-in of six zero blocks. Each of
//! a block's 512 bit positions is a path of its own, so the subsets of a block cost three XORs of planes.
//!
//! A block is the planes `U`, `R0`, `R1` and, for 4 bits, `T`. For column `4b + i`, in a row's byte `i`:
//!
//! ```text
//! u           bit b of U
//! raw & 3     bit pair (b/2) ^ 1 of R[b % 2] ^ S[b % 2]
//! raw >> 2    bit b of T
//! ```
//!
//! where bit pair `b/2` of `S[b % 2]` is that column's `2·c1 + c0`. Storing `R` XORed with `S` lets the
//! decoder join subsets and raw bits into nibbles in three operations for every four vectors.

use super::integer::{IntegerCodec, biased, plane};
use super::{Codec, Geometry};
use crate::isa::Simd;

/// The blocks that a path remembers.
pub(crate) const MEMORY: usize = 6;

pub(crate) struct Trellis<const BITS: usize>;

// Both tables come from a search over integers for the least error on Gaussian samples. They stay within
// ±32 so that AVX2 can add two `vpmaddubsw` results without saturating.
const LEVELS_3: [i8; 16] = [-29, -21, -16, -12, -9, -6, -4, -1, 1, 4, 6, 9, 12, 16, 21, 29];
const LEVELS_4: [i8; 32] = [
    -31, -25, -21, -18, -15, -13, -11, -9, -8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 8, 9, 11, 13,
    15, 17, 20, 24, 30,
];

impl<const BITS: usize> Trellis<BITS> {
    pub(crate) const LEVELS: &[i8] = if BITS == 3 { &LEVELS_3 } else { &LEVELS_4 };
    /// What level 1 stands for in a row of unit RMS.
    pub(crate) const UNIT: f32 = if BITS == 3 { 0.08425 } else { 0.1 };

    /// `S[0]` and `S[1]` of a block.
    #[inline(always)]
    pub(crate) fn subsets<S: Simd>(s: S, span: &[u8], block: usize) -> [S::I32; 2] {
        let now = (MEMORY + block) * BITS;
        let c1 =
            s.xor(plane(s, span, now), s.xor(plane(s, span, now - BITS), plane(s, span, now - 6 * BITS)));
        let c0 = s.xor(plane(s, span, now - 2 * BITS), plane(s, span, now - 4 * BITS));
        s.exchange_bits(c0, c1)
    }
}

/// The table for nibbles that have the subset in their upper half.
const fn halves_swapped<const N: usize>(levels: [i8; N]) -> [i8; N] {
    let mut swapped = levels;
    let mut i = 0;
    while i < N {
        swapped[i] = levels[(i & 16) | ((i & 3) << 2) | ((i >> 2) & 3)];
        i += 1;
    }
    swapped
}

impl<const BITS: usize> IntegerCodec for Trellis<BITS> {
    const GEOMETRY: Geometry = if BITS == 3 { Codec::Trellis3 } else { Codec::Trellis4 }.geometry();
    const LIMIT: u8 = 32;
    /// Nibbles, by `[halves swapped][b % 2]`.
    type Shared<S: Simd> = [[S::I32; 2]; 2];

    #[inline(always)]
    fn begin<S: Simd>(s: S, span: &[u8], block: usize) -> Self::Shared<S> {
        let subsets = Self::subsets(s, span, block);
        let mut nibbles = [subsets; 2];
        for parity in 0..2 {
            let raw = plane(s, span, (MEMORY + block) * BITS + 1 + parity);
            nibbles[0][parity] = s.xor(subsets[parity], s.mask(raw, 0xCCCC_CCCC));
            nibbles[1][parity] = s.xor(nibbles[0][parity], raw);
        }
        nibbles
    }

    #[inline(always)]
    fn pair<S: Simd>(s: S, nibbles: Self::Shared<S>, span: &[u8], block: usize, pair: usize) -> [S::I32; 2] {
        let (swapped, high) = (pair % 2, pair >= 2);
        let [even, odd] = nibbles[swapped];
        if BITS == 3 {
            let tables =
                &const { [biased::<S, 16>(LEVELS_3, 32), biased::<S, 16>(halves_swapped(LEVELS_3), 32)] };
            [s.lookup16(&tables[swapped], even, high), s.lookup16(&tables[swapped], odd, high)]
        } else {
            let tables =
                &const { [biased::<S, 32>(LEVELS_4, 32), biased::<S, 32>(halves_swapped(LEVELS_4), 32)] };
            let (tops, bit) = (plane(s, span, (MEMORY + block) * BITS + 3), 2 * pair as u32);
            [s.lookup32(&tables[swapped], even, tops, bit), s.lookup32(&tables[swapped], odd, tops, bit + 1)]
        }
    }
}
