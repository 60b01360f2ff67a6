//! One lane of plain Rust.

use super::{InstructionSet, Isa, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Scalar;

impl Scalar {
    pub(crate) fn of(isa: Isa) -> Option<Self> {
        (isa.set() == InstructionSet::Scalar).then_some(Self)
    }
}

macro_rules! plain {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            $body
        }
    )+};
}

#[inline(always)]
fn nibble(byte: u8, high: bool) -> usize {
    usize::from(if high { byte >> 4 } else { byte & 15 })
}

// Not inlined: unrolled into every tile, these two would triple the size of a bare-metal image.
#[inline(never)]
fn look_up(table: &[u8], nibbles: u32, high: bool, tops: u32) -> u32 {
    let (nibbles, tops) = (nibbles.to_le_bytes(), tops.to_le_bytes());
    u32::from_le_bytes(core::array::from_fn(|i| {
        table[nibble(nibbles[i], high) + 16 * usize::from(tops[i] & 1)]
    }))
}

#[inline(never)]
fn dot_bytes(weights: [u32; 2], x: &[u8; 8]) -> u32 {
    let weights = weights.map(u32::to_le_bytes);
    let products =
        weights.as_flattened().iter().zip(x).map(|(&w, &x)| i32::from(w as i8) * i32::from(x as i8));
    products.sum::<i32>() as u32
}

impl Simd for Scalar {
    const LANES: usize = 1;
    const UNSIGNED_LIMIT: u8 = 0;
    const CHAINS: usize = 1;
    type F32 = f32;
    type I32 = u32;

    #[inline(never)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    plain! {
        fn splat(value: f32) -> f32 = value;
        fn load(from: &[f32]) -> f32 = from[0];
        fn store(value: f32, to: &mut [f32]) = to[0] = value;
        fn load_short(_from: &[f32], filler: f32) -> f32 = filler;
        fn store_short(_value: f32, _to: &mut [f32]) = ();
        fn first(value: f32) -> f32 = value;
        fn add(a: f32, b: f32) -> f32 = a + b;
        fn sub(a: f32, b: f32) -> f32 = a - b;
        fn mul(a: f32, b: f32) -> f32 = a * b;
        fn div(a: f32, b: f32) -> f32 = a / b;
        fn fma(a: f32, b: f32, c: f32) -> f32 = libm::fmaf(a, b, c);
        fn min(a: f32, b: f32) -> f32 = if a < b { a } else { b };
        fn max(a: f32, b: f32) -> f32 = if a > b { a } else { b };
        fn if_less(a: f32, b: f32, then: f32, otherwise: f32) -> f32 = if a < b { then } else { otherwise };
        fn swap_lanes(value: f32, _distance: usize) -> f32 = value;
        fn bits_of(value: f32) -> u32 = value.to_bits();
        fn with_bits(bits: u32) -> f32 = f32::from_bits(bits);
        fn convert(value: u32) -> f32 = value as i32 as f32;

        fn splat_int(value: u32) -> u32 = value;
        fn load_bytes(from: &[u8]) -> u32 = u32::from_le_bytes([from[0], from[1], from[2], from[3]]);
        fn store_bytes(value: u32, to: &mut [u8]) = to[..4].copy_from_slice(&value.to_le_bytes());
        fn store_narrow(value: u32, to: &mut [u8]) = to[0] = value as u8;
        fn add_int(a: u32, b: u32) -> u32 = a.wrapping_add(b);
        fn and(a: u32, b: u32) -> u32 = a & b;
        fn xor(a: u32, b: u32) -> u32 = a ^ b;
        fn shift_left(value: u32, bits: u32) -> u32 = value << bits;
        fn shift_right_each(value: u32, bits: u32) -> u32 = value >> bits;

        fn lookup16(table: &[u8; 16], nibbles: u32, high: bool) -> u32 = look_up(table, nibbles, high, 0);
        fn lookup32(table: &[u8; 32], nibbles: u32, tops: u32, bit: u32) -> u32 =
            look_up(table, nibbles, bit >= 4, tops >> bit);
        fn dot(_limit: u8, sum: u32, weights: [u32; 2], x: &[u8; 8]) -> u32 =
            sum.wrapping_add(dot_bytes(weights, x));
        fn prefetch(_address: *const u8) = ();
    }
}
