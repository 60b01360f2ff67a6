//! NEON, alone or with dotprod and i8mm: a vector is a quarter of a panel.
#![allow(unsafe_code)]

use core::arch::aarch64::*;
use core::arch::asm;

use super::steps::steps;
use super::{InstructionSet, Isa, Simd, unroll};

#[derive(Clone, Copy)]
pub(crate) struct Neon<const DOTPROD: bool, const I8MM: bool>(());

// The intrinsics for these two instructions are not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const WORD: usize>(mut sum: uint32x4_t, weights: uint32x4_t, x: uint8x8_t) -> uint32x4_t {
    // SAFETY: the instruction touches only these registers, and the function has its feature.
    unsafe {
        asm!("sdot {sum:v}.4s, {weights:v}.16b, {x:v}.4b[{word}]", sum = inout(vreg) sum,
            weights = in(vreg) weights, x = in(vreg) x, word = const WORD,
            options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: uint32x4_t, weights: uint32x4_t, x: uint8x16_t) -> uint32x4_t {
    // SAFETY: the instruction touches only these registers, and the function has its feature.
    unsafe {
        asm!("smmla {sums:v}.4s, {x:v}.16b, {weights:v}.16b", sums = inout(vreg) sums,
            weights = in(vreg) weights, x = in(vreg) x, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

impl<const DOTPROD: bool, const I8MM: bool> Neon<DOTPROD, I8MM> {
    pub(crate) fn of(isa: Isa) -> Option<Self> {
        let set = match (DOTPROD, I8MM) {
            (_, true) => InstructionSet::NeonI8mm,
            (true, false) => InstructionSet::NeonDotprod,
            (false, false) => InstructionSet::Neon,
        };
        (isa.set() == set).then_some(Self(()))
    }

    steps! {
        // Two products of at most 128 · 127 fit in 16 bits, and four of at most 64 · 127.
        fn dot_widening(limit: u8, sum: uint32x4_t, weights: [uint32x4_t; 2], x: uint8x8_t) -> uint32x4_t = {
            let (w0, w1) = (vreinterpretq_s8_u32(weights[0]), vreinterpretq_s8_u32(weights[1]));
            let x0 = vreinterpretq_s8_u32(vdupq_lane_u32::<0>(vreinterpret_u32_u8(x)));
            let x1 = vreinterpretq_s8_u32(vdupq_lane_u32::<1>(vreinterpret_u32_u8(x)));
            let low = vmlal_s8(vmull_s8(vget_low_s8(w0), vget_low_s8(x0)), vget_low_s8(w1), vget_low_s8(x1));
            let high = vmlal_high_s8(vmull_high_s8(w0, x0), w1, x1);
            let sum = vreinterpretq_s32_u32(sum);
            vreinterpretq_u32_s32(match limit {
                ..=64 => vpadalq_s16(sum, vpaddq_s16(low, high)),
                _ => vaddq_s32(sum, vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high))),
            })
        };
        fn load_input(x: &[u8; 8]) -> uint8x8_t = vld1_u8(x.as_ptr());
    }
}

impl<const DOTPROD: bool, const I8MM: bool> Simd for Neon<DOTPROD, I8MM> {
    const LANES: usize = 4;
    const UNSIGNED_LIMIT: u8 = 0;
    const CHAINS: usize = if DOTPROD { 4 } else { 2 };
    type F32 = float32x4_t;
    type I32 = uint32x4_t;

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[inline(never)]
        fn with_neon<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn with_dotprod<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        #[inline(never)]
        #[target_feature(enable = "dotprod,i8mm")]
        fn with_i8mm<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` exists only after the features of its branch were detected.
        unsafe {
            if I8MM {
                with_i8mm(kernel)
            } else if DOTPROD {
                with_dotprod(kernel)
            } else {
                with_neon(kernel)
            }
        }
    }

    steps! {
        fn splat(value: f32) -> float32x4_t = vdupq_n_f32(value);
        fn load(from: &[f32]) -> float32x4_t = vld1q_f32(from[..4].as_ptr());
        fn store(value: float32x4_t, to: &mut [f32]) = vst1q_f32(to[..4].as_mut_ptr(), value);
        fn load_short(from: &[f32], filler: float32x4_t) -> float32x4_t = {
            let lane = |index| from.get(index).copied().unwrap_or(vgetq_lane_f32::<0>(filler));
            vld1q_f32([lane(0), lane(1), lane(2), lane(3)].as_ptr())
        };
        fn store_short(value: float32x4_t, to: &mut [f32]) = {
            let lanes = [vgetq_lane_f32::<0>(value), vgetq_lane_f32::<1>(value), vgetq_lane_f32::<2>(value)];
            unroll!(for lane in [0, 1, 2] {
                if let Some(to) = to.get_mut(lane) {
                    *to = lanes[lane];
                }
            });
        };
        fn first(value: float32x4_t) -> f32 = vgetq_lane_f32::<0>(value);
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t = vsubq_f32(a, b);
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t = vdivq_f32(a, b);
        fn fma(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
        fn min(a: float32x4_t, b: float32x4_t) -> float32x4_t = vminq_f32(a, b);
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t = vmaxq_f32(a, b);
        fn if_less(a: float32x4_t, b: float32x4_t, then: float32x4_t, otherwise: float32x4_t) -> float32x4_t =
            vbslq_f32(vcltq_f32(a, b), then, otherwise);
        fn swap_lanes(value: float32x4_t, distance: usize) -> float32x4_t =
            if distance == 1 { vrev64q_f32(value) } else { vextq_f32::<2>(value, value) };
        fn bits_of(value: float32x4_t) -> uint32x4_t = vreinterpretq_u32_f32(value);
        fn with_bits(bits: uint32x4_t) -> float32x4_t = vreinterpretq_f32_u32(bits);
        fn convert(value: uint32x4_t) -> float32x4_t = vcvtq_f32_s32(vreinterpretq_s32_u32(value));

        fn splat_int(value: u32) -> uint32x4_t = vdupq_n_u32(value);
        fn load_bytes(from: &[u8]) -> uint32x4_t = vreinterpretq_u32_u8(vld1q_u8(from[..16].as_ptr()));
        fn store_bytes(value: uint32x4_t, to: &mut [u8]) =
            vst1q_u8(to[..16].as_mut_ptr(), vreinterpretq_u8_u32(value));
        fn store_narrow(value: uint32x4_t, to: &mut [u8]) = {
            let bytes = vmovn_u16(vcombine_u16(vmovn_u32(value), vdup_n_u16(0)));
            to[..4].copy_from_slice(&vget_lane_u32::<0>(vreinterpret_u32_u8(bytes)).to_le_bytes());
        };
        fn add_int(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vaddq_u32(a, b);
        fn and(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vandq_u32(a, b);
        fn xor(a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = veorq_u32(a, b);
        fn shift_left(value: uint32x4_t, bits: u32) -> uint32x4_t = vshlq_u32(value, vdupq_n_s32(bits as i32));
        fn shift_right_each(value: uint32x4_t, bits: uint32x4_t) -> uint32x4_t =
            vshlq_u32(value, vnegq_s32(vreinterpretq_s32_u32(bits)));

        fn lookup16(table: &[u8; 16], nibbles: uint32x4_t, high: bool) -> uint32x4_t = {
            let bytes = vreinterpretq_u8_u32(nibbles);
            let index = if high { vshrq_n_u8::<4>(bytes) } else { vandq_u8(bytes, vdupq_n_u8(15)) };
            vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), index))
        };
        fn lookup32(table: &[u8; 32], nibbles: uint32x4_t, tops: uint32x4_t, bit: u32) -> uint32x4_t = {
            let (bytes, tops) = (vreinterpretq_u8_u32(nibbles), vreinterpretq_u8_u32(tops));
            // Both nibbles of a byte share this.
            let tops = vandq_u8(vshlq_u8(tops, vdupq_n_s8(-(bit as i8 % 4))), vdupq_n_u8(0x11));
            let index = if bit >= 4 { vsriq_n_u8::<4>(tops, bytes) } else { vsliq_n_u8::<4>(bytes, tops) };
            let table = uint8x16x2_t(vld1q_u8(table[..16].as_ptr()), vld1q_u8(table[16..].as_ptr()));
            vreinterpretq_u32_u8(vqtbl2q_u8(table, index))
        };
        fn exchange_bits(a: uint32x4_t, b: uint32x4_t) -> [uint32x4_t; 2] = {
            let even = vdupq_n_u32(0x5555_5555);
            [vbslq_u32(even, a, vaddq_u32(b, b)), vbslq_u32(even, vshrq_n_u32::<1>(a), b)]
        };
        fn prefetch(address: *const u8) =
            asm!("prfm pldl1keep, [{0}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));

        // `smmla` takes two rows of eight weights, and leaves sums in the order [x0·w0, x0·w1, x1·w0, x1·w1].
        fn interleave(weights: [uint32x4_t; 2]) -> [uint32x4_t; 2] =
            if I8MM { [vzip1q_u32(weights[0], weights[1]), vzip2q_u32(weights[0], weights[1])] } else { weights };
        fn separate(sums: [uint32x4_t; 2]) -> [uint32x4_t; 2] = if I8MM {
            let (low, high) = (vreinterpretq_u64_u32(sums[0]), vreinterpretq_u64_u32(sums[1]));
            [vreinterpretq_u32_u64(vzip1q_u64(low, high)), vreinterpretq_u32_u64(vzip2q_u64(low, high))]
        } else {
            sums
        };
    }

    #[inline(always)]
    fn dot(self, limit: u8, sum: uint32x4_t, weights: [uint32x4_t; 2], x: &[u8; 8]) -> uint32x4_t {
        let x = self.load_input(x);
        if !DOTPROD {
            return self.dot_widening(limit, sum, weights, x);
        }
        // SAFETY: with `DOTPROD` set, `self` exists only after dotprod was detected.
        unsafe { sdot::<1>(sdot::<0>(sum, weights[0], x), weights[1], x) }
    }

    #[inline(always)]
    fn dot_two(
        self,
        limit: u8,
        sums: [uint32x4_t; 2],
        weights: [uint32x4_t; 2],
        x: [&[u8; 8]; 2],
    ) -> [uint32x4_t; 2] {
        if !I8MM {
            return [self.dot(limit, sums[0], weights, x[0]), self.dot(limit, sums[1], weights, x[1])];
        }
        // SAFETY: with `I8MM` set, `self` exists only after i8mm was detected.
        unsafe {
            let x = vcombine_u8(self.load_input(x[0]), self.load_input(x[1]));
            [smmla(sums[0], weights[0], x), smmla(sums[1], weights[1], x)]
        }
    }
}
