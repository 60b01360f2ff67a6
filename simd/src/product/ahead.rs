//! Fetching weights before their turn.

use crate::isa::Simd;

/// Chosen with the `limits` benchmark on Zen 5: half is slower on one thread, and twice on small jobs.
pub(super) const DISTANCE_BYTES: usize = 8192;

/// Asks for a few cache lines at every step of a product. A span's worth at once would fill the queue of
/// misses, and stall the arithmetic behind it.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    next: *const u8,
    /// At most a line. A loop that takes longer over its weights asks for some lines twice.
    stride_bytes: usize,
}

impl Ahead {
    #[inline(always)]
    pub(super) fn of(weights: *const u8, distance_bytes: usize, stride_bytes: usize) -> Self {
        Self { next: weights.wrapping_add(distance_bytes), stride_bytes: stride_bytes.min(64) }
    }

    #[inline(always)]
    pub(super) fn fetch<S: Simd>(&mut self, s: S, count: usize) {
        for _ in 0..count {
            s.prefetch(self.next);
            self.next = self.next.wrapping_add(self.stride_bytes);
        }
    }
}
