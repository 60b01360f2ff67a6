//! SSE4.1, for small x86 cores and for virtual machines that hide AVX2: a vector is a quarter of a panel.
#![allow(unsafe_code)]

use core::arch::x86_64::*;

use super::pairs::{self, Pairs};
use super::steps::steps;
use super::{InstructionSet, Isa, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Sse4(());

impl Sse4 {
    pub(crate) fn of(isa: Isa) -> Option<Self> {
        (isa.set() == InstructionSet::Sse4).then_some(Self(()))
    }

    steps! {
        // These CPUs have no FMA. The product is exact in f64, and a sum that is rounded to odd there rounds
        // to f32 as the exact one would (Boldo and Melquiond). `error` is Knuth's two-sum.
        fn fma_of_low_half(a: __m128, b: __m128, c: __m128) -> __m128 = {
            let (product, c) = (_mm_mul_pd(_mm_cvtps_pd(a), _mm_cvtps_pd(b)), _mm_cvtps_pd(c));
            let sum = _mm_add_pd(product, c);
            let added = _mm_sub_pd(sum, product);
            let error = _mm_add_pd(_mm_sub_pd(product, _mm_sub_pd(sum, added)), _mm_sub_pd(c, added));
            // Negative where the sum was rounded away from zero, and NaN where it is not finite.
            let direction = _mm_mul_pd(error, sum);
            let away = _mm_castpd_si128(_mm_cmplt_pd(direction, _mm_setzero_pd()));
            let inexact = _mm_or_si128(away, _mm_castpd_si128(_mm_cmpgt_pd(direction, _mm_setzero_pd())));
            let odd = _mm_or_si128(_mm_add_epi64(_mm_castpd_si128(sum), away), _mm_srli_epi64::<63>(inexact));
            _mm_cvtpd_ps(_mm_castsi128_pd(odd))
        };
    }
}

impl Pairs for Sse4 {
    steps! {
        fn shuffle(table: &[u8], index: __m128i) -> __m128i =
            _mm_shuffle_epi8(_mm_loadu_si128(table[..16].as_ptr().cast()), index);
        fn choose_by_sign(choices: [__m128i; 2], signs: __m128i) -> __m128i =
            _mm_blendv_epi8(choices[0], choices[1], signs);
        fn pair_sums(unsigned: __m128i, signed: __m128i) -> __m128i = _mm_maddubs_epi16(unsigned, signed);
        fn signed_pair_sums(weights: __m128i, x: __m128i) -> __m128i =
            _mm_maddubs_epi16(_mm_abs_epi8(weights), _mm_sign_epi8(x, weights));
        fn add_words(a: __m128i, b: __m128i) -> __m128i = _mm_add_epi16(a, b);
        fn widen(words: __m128i) -> __m128i = _mm_madd_epi16(words, _mm_set1_epi16(1));
    }
}

impl Simd for Sse4 {
    const LANES: usize = 4;
    const UNSIGNED_LIMIT: u8 = pairs::UNSIGNED_LIMIT;
    const CHAINS: usize = 2;
    type F32 = __m128;
    type I32 = __m128i;

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "sse4.1")]
        fn with_sse4<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` exists only after the feature was detected.
        unsafe { with_sse4(kernel) }
    }

    steps! {
        fn splat(value: f32) -> __m128 = _mm_set1_ps(value);
        fn load(from: &[f32]) -> __m128 = _mm_loadu_ps(from[..4].as_ptr());
        fn store(value: __m128, to: &mut [f32]) = _mm_storeu_ps(to[..4].as_mut_ptr(), value);
        fn load_short(from: &[f32], filler: __m128) -> __m128 = {
            let mut lanes: [f32; 4] = bytemuck::cast(filler);
            lanes.iter_mut().zip(from).for_each(|(lane, from)| *lane = *from);
            bytemuck::cast(lanes)
        };
        fn store_short(value: __m128, to: &mut [f32]) =
            to.iter_mut().zip(bytemuck::cast::<_, [f32; 4]>(value)).for_each(|(to, lane)| *to = lane);
        fn first(value: __m128) -> f32 = _mm_cvtss_f32(value);
        fn add(a: __m128, b: __m128) -> __m128 = _mm_add_ps(a, b);
        fn sub(a: __m128, b: __m128) -> __m128 = _mm_sub_ps(a, b);
        fn mul(a: __m128, b: __m128) -> __m128 = _mm_mul_ps(a, b);
        fn div(a: __m128, b: __m128) -> __m128 = _mm_div_ps(a, b);
        fn min(a: __m128, b: __m128) -> __m128 = _mm_min_ps(a, b);
        fn max(a: __m128, b: __m128) -> __m128 = _mm_max_ps(a, b);
        fn if_less(a: __m128, b: __m128, then: __m128, otherwise: __m128) -> __m128 =
            _mm_blendv_ps(otherwise, then, _mm_cmplt_ps(a, b));
        fn swap_lanes(value: __m128, distance: usize) -> __m128 = match distance {
            1 => _mm_shuffle_ps::<0b10_11_00_01>(value, value),
            _ => _mm_shuffle_ps::<0b01_00_11_10>(value, value),
        };
        fn bits_of(value: __m128) -> __m128i = _mm_castps_si128(value);
        fn with_bits(bits: __m128i) -> __m128 = _mm_castsi128_ps(bits);
        fn convert(value: __m128i) -> __m128 = _mm_cvtepi32_ps(value);

        fn splat_int(value: u32) -> __m128i = _mm_set1_epi32(value as i32);
        fn load_bytes(from: &[u8]) -> __m128i = _mm_loadu_si128(from[..16].as_ptr().cast());
        fn store_bytes(value: __m128i, to: &mut [u8]) = _mm_storeu_si128(to[..16].as_mut_ptr().cast(), value);
        fn store_narrow(value: __m128i, to: &mut [u8]) = {
            let words = _mm_packs_epi32(value, value);
            to[..4].copy_from_slice(&_mm_cvtsi128_si32(_mm_packs_epi16(words, words)).to_le_bytes());
        };
        fn add_int(a: __m128i, b: __m128i) -> __m128i = _mm_add_epi32(a, b);
        fn and(a: __m128i, b: __m128i) -> __m128i = _mm_and_si128(a, b);
        fn xor(a: __m128i, b: __m128i) -> __m128i = _mm_xor_si128(a, b);
        fn shift_left(value: __m128i, bits: u32) -> __m128i = _mm_sll_epi32(value, _mm_cvtsi32_si128(bits as i32));
        fn shift_right(value: __m128i, bits: u32) -> __m128i = _mm_srl_epi32(value, _mm_cvtsi32_si128(bits as i32));
        fn shift_right_each(value: __m128i, bits: __m128i) -> __m128i = {
            let [value, bits]: [[u32; 4]; 2] = bytemuck::cast([value, bits]);
            bytemuck::cast([value[0] >> bits[0], value[1] >> bits[1], value[2] >> bits[2], value[3] >> bits[3]])
        };
        fn prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }

    #[inline(always)]
    fn fma(self, a: __m128, b: __m128, c: __m128) -> __m128 {
        let low = self.fma_of_low_half(a, b, c);
        let high = self.fma_of_low_half(self.swap_lanes(a, 2), self.swap_lanes(b, 2), self.swap_lanes(c, 2));
        // SAFETY: every x86-64 CPU has this instruction.
        unsafe { _mm_movelh_ps(low, high) }
    }

    #[inline(always)]
    fn lookup16(self, table: &[u8; 16], nibbles: __m128i, high: bool) -> __m128i {
        self.shuffle(table, self.nibble(nibbles, high))
    }

    #[inline(always)]
    fn lookup32(self, table: &[u8; 32], nibbles: __m128i, tops: __m128i, bit: u32) -> __m128i {
        self.shuffle_twice(table, nibbles, tops, bit)
    }

    #[inline(always)]
    fn dot(self, limit: u8, sum: __m128i, weights: [__m128i; 2], x: &[u8; 8]) -> __m128i {
        self.dot_by_pairs(limit, sum, weights, x)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Significands of few bits put many sums exactly between two floats, or just beside that.
    #[test]
    fn fma_rounds_once() {
        let significands = [0, 1, 0x800, 0x1001, 0x40_0000, 0x7F_F000, 0x7F_FFFF];
        let exponents = [0, 1, 52, 63, 73, 103, 104, 126, 127, 128, 151, 190, 254, 255];
        let floats = || {
            let bits =
                exponents.into_iter().flat_map(move |exponent| significands.map(|low| exponent << 23 | low));
            bits.map(f32::from_bits)
        };
        // Only instructions of SSE2 are used.
        let s = Sse4(());
        for (a, b) in floats().flat_map(|a| floats().map(move |b| (a, b))) {
            for c in floats() {
                let (a, c) = ([a, -a, a, -a], [c, c, -c, -c]);
                let ours: [f32; 4] = bytemuck::cast(s.fma(s.load(&a), s.splat(b), s.load(&c)));
                for lane in 0..4 {
                    let exact = libm::fmaf(a[lane], b, c[lane]);
                    let is_same =
                        ours[lane].to_bits() == exact.to_bits() || ours[lane].is_nan() && exact.is_nan();
                    assert!(is_same, "{:e} · {b:e} + {:e}", a[lane], c[lane]);
                }
            }
        }
    }
}
