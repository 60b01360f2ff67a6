//! AVX-512 with VNNI and VBMI: a vector is a whole panel of 16 rows.
#![allow(unsafe_code)]

use core::arch::x86_64::*;

use super::steps::steps;
use super::{InstructionSet, Isa, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub(crate) fn of(isa: Isa) -> Option<Self> {
        (isa.set() == InstructionSet::Avx512).then_some(Self(()))
    }
}

/// `vpternlogd`'s truth table for `a ? b : c`.
const SELECT: i32 = 0xCA;

/// A mask of no more lanes than `values` has.
#[inline(always)]
fn lanes_of(values: &[f32]) -> __mmask16 {
    (1 << (values.len() % 16)) - 1
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const UNSIGNED_LIMIT: u8 = 128;
    const CHAINS: usize = 8;
    const HAS_LOOKUP256: bool = true;
    type F32 = __m512;
    type I32 = __m512i;

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni,avx512vbmi")]
        fn with_features<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` exists only after these features were detected.
        unsafe { with_features(kernel) }
    }

    steps! {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn load(from: &[f32]) -> __m512 = _mm512_loadu_ps(from[..16].as_ptr());
        fn store(value: __m512, to: &mut [f32]) = _mm512_storeu_ps(to[..16].as_mut_ptr(), value);
        fn load_short(from: &[f32], filler: __m512) -> __m512 =
            _mm512_mask_loadu_ps(filler, lanes_of(from), from.as_ptr());
        fn store_short(value: __m512, to: &mut [f32]) = {
            let mask = lanes_of(to);
            _mm512_mask_storeu_ps(to.as_mut_ptr(), mask, value);
        };
        fn first(value: __m512) -> f32 = _mm512_cvtss_f32(value);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn fma(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn if_less(a: __m512, b: __m512, then: __m512, otherwise: __m512) -> __m512 =
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then);
        fn swap_lanes(value: __m512, distance: usize) -> __m512 = match distance {
            1 => _mm512_permute_ps::<0b10_11_00_01>(value),
            2 => _mm512_permute_ps::<0b01_00_11_10>(value),
            4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(value, value),
            _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(value, value),
        };
        fn bits_of(value: __m512) -> __m512i = _mm512_castps_si512(value);
        fn with_bits(bits: __m512i) -> __m512 = _mm512_castsi512_ps(bits);
        fn convert(value: __m512i) -> __m512 = _mm512_cvtepi32_ps(value);

        fn splat_int(value: u32) -> __m512i = _mm512_set1_epi32(value as i32);
        fn load_bytes(from: &[u8]) -> __m512i = _mm512_loadu_si512(from[..64].as_ptr().cast());
        fn store_bytes(value: __m512i, to: &mut [u8]) = _mm512_storeu_si512(to[..64].as_mut_ptr().cast(), value);
        fn store_narrow(value: __m512i, to: &mut [u8]) =
            _mm_storeu_si128(to[..16].as_mut_ptr().cast(), _mm512_cvtepi32_epi8(value));
        fn add_int(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn shift_left(value: __m512i, bits: u32) -> __m512i =
            _mm512_sll_epi32(value, _mm_cvtsi32_si128(bits as i32));
        fn shift_right_each(value: __m512i, bits: __m512i) -> __m512i = _mm512_srlv_epi32(value, bits);

        // `vpermb` reads six bits of each index, so a repeated table makes masking needless.
        fn lookup16(table: &[u8; 16], nibbles: __m512i, high: bool) -> __m512i = {
            let index = if high { _mm512_srli_epi32::<4>(nibbles) } else { nibbles };
            _mm512_permutexvar_epi8(index, _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())))
        };
        fn lookup32(table: &[u8; 32], nibbles: __m512i, tops: __m512i, bit: u32) -> __m512i = {
            let nibbles = if bit >= 4 { _mm512_srli_epi32::<4>(nibbles) } else { nibbles };
            let tops = _mm512_rolv_epi32(tops, _mm512_set1_epi32(4 - bit as i32));
            let index = _mm512_ternarylogic_epi32::<SELECT>(_mm512_set1_epi8(15), nibbles, tops);
            _mm512_permutexvar_epi8(index, _mm512_broadcast_i64x4(_mm256_loadu_si256(table.as_ptr().cast())))
        };
        fn lookup256(table: &[u8; 256], bytes: __m512i) -> __m512i = {
            let [a, b, c, d] = table.as_ptr().cast::<[__m512i; 4]>().read_unaligned();
            let high = _mm512_movepi8_mask(bytes);
            _mm512_mask2_permutex2var_epi8(c, _mm512_mask2_permutex2var_epi8(a, bytes, !high, b), high, d)
        };
        fn dot(_limit: u8, sum: __m512i, weights: [__m512i; 2], x: &[u8; 8]) -> __m512i = {
            let [x0, x1] = x.as_chunks::<4>().0 else { unreachable!() };
            let sum = _mm512_dpbusd_epi32(sum, weights[0], _mm512_set1_epi32(i32::from_le_bytes(*x0)));
            _mm512_dpbusd_epi32(sum, weights[1], _mm512_set1_epi32(i32::from_le_bytes(*x1)))
        };
        fn prefetch(address: *const u8) = _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
}
