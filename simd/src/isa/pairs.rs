//! Look-ups and dot products for x86 without VBMI or VNNI: 16-byte shuffles, and products added in pairs.

use super::Simd;

/// Four products of at most 64 · 127 still fit in 16 bits.
pub(super) const UNSIGNED_LIMIT: u8 = 32;

/// The instructions that SSE4 and AVX2 have in common, and the steps that they make of them.
pub(super) trait Pairs: Simd {
    /// `pshufb`, on the first 16 bytes of `table`.
    fn shuffle(self, table: &[u8], index: Self::I32) -> Self::I32;
    fn choose_by_sign(self, choices: [Self::I32; 2], signs: Self::I32) -> Self::I32;
    /// `pmaddubsw`.
    fn pair_sums(self, unsigned: Self::I32, signed: Self::I32) -> Self::I32;
    /// The same for signed weights, which move their signs to the input. Biased ones would saturate.
    fn signed_pair_sums(self, weights: Self::I32, x: Self::I32) -> Self::I32;
    fn add_words(self, a: Self::I32, b: Self::I32) -> Self::I32;
    /// Adds the two words of each lane.
    fn widen(self, words: Self::I32) -> Self::I32;

    #[inline(always)]
    fn nibble(self, bytes: Self::I32, high: bool) -> Self::I32 {
        self.mask(if high { self.shift_right(bytes, 4) } else { bytes }, 0x0F0F_0F0F)
    }

    /// Each half of `x`, in every lane.
    #[inline(always)]
    fn splat_halves(self, x: &[u8; 8]) -> [Self::I32; 2] {
        let [first, second] = x.as_chunks().0 else { unreachable!() };
        [self.splat_int(u32::from_le_bytes(*first)), self.splat_int(u32::from_le_bytes(*second))]
    }

    /// [`Simd::lookup32`].
    #[inline(always)]
    fn shuffle_twice(self, table: &[u8; 32], nibbles: Self::I32, tops: Self::I32, bit: u32) -> Self::I32 {
        let index = self.nibble(nibbles, bit >= 4);
        let halves = [self.shuffle(&table[..16], index), self.shuffle(&table[16..], index)];
        self.choose_by_sign(halves, self.shift_left(tops, 7 - bit))
    }

    /// [`Simd::dot`].
    #[inline(always)]
    fn dot_by_pairs(self, limit: u8, sum: Self::I32, weights: [Self::I32; 2], x: &[u8; 8]) -> Self::I32 {
        let x = self.splat_halves(x);
        if limit <= UNSIGNED_LIMIT {
            let words = self.add_words(self.pair_sums(weights[0], x[0]), self.pair_sums(weights[1], x[1]));
            self.add_int(sum, self.widen(words))
        } else {
            let sum = self.add_int(sum, self.widen(self.signed_pair_sums(weights[0], x[0])));
            self.add_int(sum, self.widen(self.signed_pair_sums(weights[1], x[1])))
        }
    }
}
