//! AVX2, with or without AVX-VNNI: a vector is half a panel.
#![allow(unsafe_code)]

use core::arch::x86_64::*;

use super::pairs::{self, Pairs};
use super::steps::steps;
use super::{InstructionSet, Isa, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub(crate) fn of(isa: Isa) -> Option<Self> {
        (isa.set() == if VNNI { InstructionSet::AvxVnni } else { InstructionSet::Avx2 }).then_some(Self(()))
    }

    steps! {
        fn lanes_of(values: &[f32]) -> __m256i =
            _mm256_cmpgt_epi32(_mm256_set1_epi32((values.len() % 8) as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    }

    #[inline(always)]
    fn dot_vnni(self, sum: __m256i, weights: __m256i, x: __m256i) -> __m256i {
        assert!(VNNI);
        // SAFETY: with `VNNI` set, `self` exists only after AVX-VNNI was detected.
        unsafe { _mm256_dpbusd_avx_epi32(sum, weights, x) }
    }
}

impl<const VNNI: bool> Pairs for Avx2<VNNI> {
    steps! {
        fn shuffle(table: &[u8], index: __m256i) -> __m256i =
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table[..16].as_ptr().cast())), index);
        fn choose_by_sign(choices: [__m256i; 2], signs: __m256i) -> __m256i =
            _mm256_blendv_epi8(choices[0], choices[1], signs);
        fn pair_sums(unsigned: __m256i, signed: __m256i) -> __m256i = _mm256_maddubs_epi16(unsigned, signed);
        fn signed_pair_sums(weights: __m256i, x: __m256i) -> __m256i =
            _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(x, weights));
        fn add_words(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi16(a, b);
        fn widen(words: __m256i) -> __m256i = _mm256_madd_epi16(words, _mm256_set1_epi16(1));
    }
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    const LANES: usize = 8;
    const UNSIGNED_LIMIT: u8 = if VNNI { 128 } else { pairs::UNSIGNED_LIMIT };
    const CHAINS: usize = if VNNI { 8 } else { 2 };
    type F32 = __m256;
    type I32 = __m256i;

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,avxvnni")]
        fn with_vnni<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` exists only after the features of its branch were detected.
        unsafe { if VNNI { with_vnni(kernel) } else { with_avx2(kernel) } }
    }

    steps! {
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn load(from: &[f32]) -> __m256 = _mm256_loadu_ps(from[..8].as_ptr());
        fn store(value: __m256, to: &mut [f32]) = _mm256_storeu_ps(to[..8].as_mut_ptr(), value);
        fn first(value: __m256) -> f32 = _mm256_cvtss_f32(value);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        fn fma(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn if_less(a: __m256, b: __m256, then: __m256, otherwise: __m256) -> __m256 =
            _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b));
        fn swap_lanes(value: __m256, distance: usize) -> __m256 = match distance {
            1 => _mm256_permute_ps::<0b10_11_00_01>(value),
            2 => _mm256_permute_ps::<0b01_00_11_10>(value),
            _ => _mm256_permute2f128_ps::<1>(value, value),
        };
        fn bits_of(value: __m256) -> __m256i = _mm256_castps_si256(value);
        fn with_bits(bits: __m256i) -> __m256 = _mm256_castsi256_ps(bits);
        fn convert(value: __m256i) -> __m256 = _mm256_cvtepi32_ps(value);

        fn splat_int(value: u32) -> __m256i = _mm256_set1_epi32(value as i32);
        fn load_bytes(from: &[u8]) -> __m256i = _mm256_loadu_si256(from[..32].as_ptr().cast());
        fn store_bytes(value: __m256i, to: &mut [u8]) = _mm256_storeu_si256(to[..32].as_mut_ptr().cast(), value);
        fn store_narrow(value: __m256i, to: &mut [u8]) = {
            let words = _mm_packs_epi32(_mm256_castsi256_si128(value), _mm256_extracti128_si256::<1>(value));
            to[..8].copy_from_slice(&_mm_cvtsi128_si64(_mm_packs_epi16(words, words)).to_le_bytes());
        };
        fn add_int(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        fn and(a: __m256i, b: __m256i) -> __m256i = _mm256_and_si256(a, b);
        fn xor(a: __m256i, b: __m256i) -> __m256i = _mm256_xor_si256(a, b);
        fn shift_left(value: __m256i, bits: u32) -> __m256i =
            _mm256_sll_epi32(value, _mm_cvtsi32_si128(bits as i32));
        fn shift_right_each(value: __m256i, bits: __m256i) -> __m256i = _mm256_srlv_epi32(value, bits);
        fn prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }

    #[inline(always)]
    fn load_short(self, from: &[f32], filler: __m256) -> __m256 {
        let mask = self.lanes_of(from);
        // SAFETY: `self` exists only after detection, and the mask has no more lanes than `from`.
        unsafe { _mm256_blendv_ps(filler, _mm256_maskload_ps(from.as_ptr(), mask), self.with_bits(mask)) }
    }

    #[inline(always)]
    fn store_short(self, value: __m256, to: &mut [f32]) {
        // SAFETY: `self` exists only after detection, and the mask has no more lanes than `to`.
        unsafe {
            let mask = self.lanes_of(to);
            _mm256_maskstore_ps(to.as_mut_ptr(), mask, value);
        }
    }

    #[inline(always)]
    fn lookup16(self, table: &[u8; 16], nibbles: __m256i, high: bool) -> __m256i {
        self.shuffle(table, self.nibble(nibbles, high))
    }

    #[inline(always)]
    fn lookup32(self, table: &[u8; 32], nibbles: __m256i, tops: __m256i, bit: u32) -> __m256i {
        self.shuffle_twice(table, nibbles, tops, bit)
    }

    #[inline(always)]
    fn dot(self, limit: u8, sum: __m256i, weights: [__m256i; 2], x: &[u8; 8]) -> __m256i {
        if !VNNI {
            return self.dot_by_pairs(limit, sum, weights, x);
        }
        let x = self.splat_halves(x);
        self.dot_vnni(self.dot_vnni(sum, weights[0], x[0]), weights[1], x[1])
    }
}
