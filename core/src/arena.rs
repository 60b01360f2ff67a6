//! A bump allocator over the caller's memory, which can also just count.
//!
//! The plan is the code that carves, run on a counting arena, so the two cannot disagree.

use bytemuck::Pod;
use wastenot_simd::GridMut;

/// Everything starts on a cache line.
pub(crate) const ALIGN: usize = 64;

pub(crate) struct Arena<'m> {
    /// What is left, or `None` when counting, which hands out empty slices.
    rest: Option<&'m mut [u8]>,
    used_bytes: u64,
}

impl<'m> Arena<'m> {
    pub fn counting() -> Self {
        Self { rest: None, used_bytes: 0 }
    }

    /// `memory` starts at a multiple of every alignment that will be asked for, and holds what was counted.
    pub fn over(memory: &'m mut [u8]) -> Self {
        Self { rest: Some(memory), used_bytes: 0 }
    }

    /// The bytes that `carve` takes.
    pub fn measure<T>(carve: impl FnOnce(&mut Arena<'m>) -> T) -> u64 {
        let mut arena = Self::counting();
        carve(&mut arena);
        arena.used_bytes
    }

    /// Saturates, so that an absurd request is refused by the plan and does not wrap.
    pub fn used_bytes(&self) -> u64 {
        self.used_bytes
    }

    /// Takes `len` bytes, rounded up to `align`. They may hold anything.
    pub fn bytes(&mut self, len: u64, align: usize) -> &'m mut [u8] {
        let round = |bytes: u64| bytes.checked_next_multiple_of(align as u64).unwrap_or(u64::MAX);
        let (before, start) = (self.used_bytes, round(self.used_bytes));
        self.used_bytes = start.saturating_add(round(len));
        let Some(rest) = &mut self.rest else { return &mut [] };
        let taken = rest.split_off_mut(..(self.used_bytes - before) as usize).expect("the plan counted this");
        &mut taken[(start - before) as usize..]
    }

    /// Takes `count · len` plain values, which may hold anything. Their pages are not touched.
    pub fn take<T: Pod>(&mut self, count: usize, len: usize) -> &'m mut [T] {
        let bytes = (count as u64).saturating_mul(len as u64).saturating_mul(size_of::<T>() as u64);
        match self.bytes(bytes, ALIGN) {
            [] => &mut [],
            taken => bytemuck::cast_slice_mut(&mut taken[..bytes as usize]),
        }
    }

    /// Takes rows of floats an odd number of cache lines apart, so that a column spreads over the cache.
    pub fn grid(&mut self, rows: usize, columns: usize) -> GridMut<'m> {
        let stride = (columns.div_ceil(16) | 1) * 16;
        GridMut::strided(self.take(rows, stride), columns, stride)
    }

    /// Takes `len` values made by `make`. They are never dropped.
    #[allow(unsafe_code)]
    pub fn table<T>(&mut self, len: usize, mut make: impl FnMut() -> T) -> &'m mut [T] {
        const { assert!(align_of::<T>() <= ALIGN && size_of::<T>() > 0) };
        let bytes = self.take::<u8>(len, size_of::<T>());
        if bytes.is_empty() {
            return &mut [];
        }
        let start = bytes.as_mut_ptr().cast::<T>();
        assert!(start.is_aligned());
        for index in 0..len {
            // SAFETY: the memory is exclusive, aligned, and exactly `len` values long.
            unsafe { start.add(index).write(make()) };
        }
        // SAFETY: as above, for all of `'m`, and every value has been written. A `T` may have padding,
        // but `Engine::new` takes its memory for good, so nobody sees that as bytes again.
        unsafe { core::slice::from_raw_parts_mut(start, len) }
    }

    /// Whatever has not been taken.
    pub fn into_rest(self) -> &'m mut [u8] {
        self.rest.unwrap_or_default()
    }
}
