//! The steps that an instruction set supplies, and the few that follow from them.

/// The widest vector, and the logical lane count that fixes the order of sums on all narrower ones.
pub(crate) const MAX_LANES: usize = 16;

/// One instruction set. Holding a value proves that the CPU supports it.
///
/// An `I32` is also read as four bytes a lane, lowest first. Loads and stores panic on a short slice.
pub(crate) trait Simd: Copy {
    /// 32-bit lanes in a vector: 1, 4, 8 or 16.
    const LANES: usize;
    /// Weights of at most this magnitude go into [`Self::dot`] unsigned, with that magnitude added.
    const UNSIGNED_LIMIT: u8;
    /// The independent sums that keep [`Self::dot`] busy.
    const CHAINS: usize;
    /// Whether the set has [`Self::lookup256`].
    const HAS_LOOKUP256: bool = false;
    type F32: Copy;
    type I32: Copy;

    /// Calls `kernel` in a function of its own that has this set's target features.
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::F32;
    fn load(self, from: &[f32]) -> Self::F32;
    fn store(self, value: Self::F32, to: &mut [f32]);
    fn first(self, value: Self::F32) -> f32;
    fn add(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn sub(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn mul(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn div(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// `a·b + c`, rounded once.
    fn fma(self, a: Self::F32, b: Self::F32, c: Self::F32) -> Self::F32;
    fn min(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn max(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// `then` in the lanes where `a < b`, and `otherwise` in the rest.
    fn if_less(self, a: Self::F32, b: Self::F32, then: Self::F32, otherwise: Self::F32) -> Self::F32;
    /// Lane `i` takes lane `i ^ distance`, a power of two below `LANES`.
    fn swap_lanes(self, value: Self::F32, distance: usize) -> Self::F32;
    fn bits_of(self, value: Self::F32) -> Self::I32;
    fn with_bits(self, bits: Self::I32) -> Self::F32;
    fn convert(self, value: Self::I32) -> Self::F32;

    fn splat_int(self, value: u32) -> Self::I32;
    fn load_bytes(self, from: &[u8]) -> Self::I32;
    fn store_bytes(self, value: Self::I32, to: &mut [u8]);
    /// Stores one byte a lane. Each lane is within the range of an `i8`.
    fn store_narrow(self, value: Self::I32, to: &mut [u8]);
    fn add_int(self, a: Self::I32, b: Self::I32) -> Self::I32;
    fn and(self, a: Self::I32, b: Self::I32) -> Self::I32;
    fn xor(self, a: Self::I32, b: Self::I32) -> Self::I32;
    fn shift_left(self, value: Self::I32, bits: u32) -> Self::I32;
    /// Shifts in zeros, by a count below 32 for each lane.
    fn shift_right_each(self, value: Self::I32, bits: Self::I32) -> Self::I32;

    /// `table[nibble]` for the low or the high nibble of each byte.
    fn lookup16(self, table: &[u8; 16], nibbles: Self::I32, high: bool) -> Self::I32;
    /// `table[nibble + 16·top]`, where `top` is bit number `bit` of the same byte of `tops`. The nibble is
    /// the high one if that bit is in a high nibble too.
    fn lookup32(self, table: &[u8; 32], nibbles: Self::I32, tops: Self::I32, bit: u32) -> Self::I32;

    /// Adds to each lane its eight weight bytes times the signed bytes `x`, none of which is −128.
    /// No weight is larger in magnitude than `limit`, a constant.
    fn dot(self, limit: u8, sum: Self::I32, weights: [Self::I32; 2], x: &[u8; 8]) -> Self::I32;

    /// Loads fewer lanes than a vector has, and `filler` into the rest.
    fn load_short(self, from: &[f32], filler: Self::F32) -> Self::F32;
    /// Stores fewer lanes than a vector has.
    fn store_short(self, value: Self::F32, to: &mut [f32]);

    /// Asks for the cache line at `address`, which need not be valid.
    fn prefetch(self, address: *const u8);

    #[inline(always)]
    fn lanes(self) -> usize {
        Self::LANES
    }

    /// Exchanges the odd bits of `a` with the even bits of `b`.
    #[inline(always)]
    fn exchange_bits(self, a: Self::I32, b: Self::I32) -> [Self::I32; 2] {
        let exchanged = self.mask(self.xor(self.shift_right(a, 1), b), 0x5555_5555);
        [self.xor(a, self.shift_left(exchanged, 1)), self.xor(b, exchanged)]
    }

    /// `table[byte]` for each byte.
    fn lookup256(self, _table: &[u8; 256], _bytes: Self::I32) -> Self::I32 {
        unreachable!("this instruction set has no such look-up")
    }

    /// Orders weights for [`Self::dot_two`].
    #[inline(always)]
    fn interleave(self, weights: [Self::I32; 2]) -> [Self::I32; 2] {
        weights
    }

    /// [`Self::dot`] for two inputs. The sums stay in a private order until [`Self::separate`].
    #[inline(always)]
    fn dot_two(
        self,
        limit: u8,
        sums: [Self::I32; 2],
        weights: [Self::I32; 2],
        x: [&[u8; 8]; 2],
    ) -> [Self::I32; 2] {
        [self.dot(limit, sums[0], weights, x[0]), self.dot(limit, sums[1], weights, x[1])]
    }

    /// One vector for each input, from the sums of [`Self::dot_two`].
    #[inline(always)]
    fn separate(self, sums: [Self::I32; 2]) -> [Self::I32; 2] {
        sums
    }

    #[inline(always)]
    fn shift_right(self, value: Self::I32, bits: u32) -> Self::I32 {
        self.shift_right_each(value, self.splat_int(bits))
    }

    #[inline(always)]
    fn mask(self, value: Self::I32, mask: u32) -> Self::I32 {
        self.and(value, self.splat_int(mask))
    }

    #[inline(always)]
    fn abs(self, value: Self::F32) -> Self::F32 {
        self.with_bits(self.mask(self.bits_of(value), u32::MAX >> 1))
    }

    /// Loads as many lanes as `from` holds, and `filler` into the rest.
    #[inline(always)]
    fn load_or(self, from: &[f32], filler: f32) -> Self::F32 {
        if from.len() >= Self::LANES { self.load(from) } else { self.load_short(from, self.splat(filler)) }
    }

    /// Loads as many lanes as `from` holds, and zeros into the rest.
    #[inline(always)]
    fn load_up_to(self, from: &[f32]) -> Self::F32 {
        self.load_or(from, 0.0)
    }

    /// Stores as many lanes as `to` holds.
    #[inline(always)]
    fn store_up_to(self, value: Self::F32, to: &mut [f32]) {
        if to.len() >= Self::LANES {
            self.store(value, to);
        } else {
            self.store_short(value, to);
        }
    }

    /// Combines all lanes, halves first.
    #[inline(always)]
    fn reduce(self, mut value: Self::F32, combine: impl Fn(Self::F32, Self::F32) -> Self::F32) -> f32 {
        for distance in [8, 4, 2, 1] {
            if distance < Self::LANES {
                value = combine(value, self.swap_lanes(value, distance));
            }
        }
        self.first(value)
    }

    #[inline(always)]
    fn largest(self, value: Self::F32) -> f32 {
        self.reduce(
            value,
            #[inline(always)]
            |a, b| self.max(a, b),
        )
    }

    /// Sums `len` terms in [`MAX_LANES`] logical lanes. `add_terms(sum, at)` adds the terms from `at` on.
    #[inline(always)]
    fn sum(self, len: usize, mut add_terms: impl FnMut(Self::F32, usize) -> Self::F32) -> f32 {
        let parts = MAX_LANES / Self::LANES;
        let mut sums = [self.splat(0.0); MAX_LANES];
        let mut start = 0;
        while len - start >= MAX_LANES {
            for part in 0..parts {
                sums[part] = add_terms(sums[part], start + part * Self::LANES);
            }
            start += MAX_LANES;
        }
        for part in 0..parts {
            if start + part * Self::LANES < len {
                sums[part] = add_terms(sums[part], start + part * Self::LANES);
            }
        }
        for half in [8, 4, 2, 1] {
            if half < parts {
                for part in 0..half {
                    sums[part] = self.add(sums[part], sums[part + half]);
                }
            }
        }
        self.reduce(
            sums[0],
            #[inline(always)]
            |a, b| self.add(a, b),
        )
    }

    /// Replaces each vector of `values` by `change(vector, its index in values)`.
    #[inline(always)]
    fn update(self, values: &mut [f32], mut change: impl FnMut(Self::F32, usize) -> Self::F32) {
        let mut at = 0;
        while values.len() - at >= Self::LANES {
            self.store(change(self.load(&values[at..]), at), &mut values[at..]);
            at += Self::LANES;
        }
        if at < values.len() {
            let tail = &mut values[at..];
            self.store_short(change(self.load_short(tail, self.splat(0.0)), at), tail);
        }
    }
}

/// Implements steps that are one expression of intrinsics each, on a token that proves their features.
#[allow(unused_macros)]
macro_rules! steps {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)+) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` exists only after detection, and each pointer comes from a slice or an array
            // that the same expression cuts to the length accessed, or whose length makes the mask.
            // A prefetch accesses nothing.
            unsafe { $body }
        }
    )+};
}
#[allow(unused_imports)]
pub(super) use steps;
