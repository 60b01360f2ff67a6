//! Parallel loops. Threads take items from one iterator, so `chunks_mut` and `zip` split the work safely,
//! and a slow core simply takes fewer.

use core::cell::UnsafeCell;
use core::sync::atomic::{AtomicBool, Ordering};

use wastenot_simd::Isa;

use crate::host::Workers;

#[derive(Clone, Copy)]
pub(crate) struct Cpu<'a> {
    pub isa: Isa,
    pub workers: &'a dyn Workers,
}

impl Cpu<'_> {
    pub fn for_each<I: Iterator + Send>(self, items: I, work: impl Fn(I::Item) + Sync) {
        self.for_each_with(core::iter::repeat(()), items, |(), item| work(item));
    }

    /// Gives each thread one of `scratches` for all of its items. There must be at least one.
    pub fn for_each_with<S: Iterator + Send, I: Iterator + Send>(
        self,
        scratches: S,
        items: I,
        work: impl Fn(&mut S::Item, I::Item) + Sync,
    ) {
        let worth_sharing = items.size_hint().1.is_none_or(|most| most > 1);
        let (scratches, items) = (Shared::new(scratches), Shared::new(items.fuse()));
        let job = || {
            let Some(mut scratch) = scratches.next() else { return };
            while let Some(item) = items.next() {
                work(&mut scratch, item);
            }
        };
        if worth_sharing { self.workers.run(&job) } else { job() }
    }
}

/// An iterator behind a spin lock, which is held for nanoseconds.
struct Shared<I> {
    locked: AtomicBool,
    items: UnsafeCell<I>,
}

#[allow(unsafe_code)]
// SAFETY: the lock lets one thread at a time use the iterator, and `I: Send` lets that be any thread.
unsafe impl<I: Send> Sync for Shared<I> {}

struct Unlock<'a>(&'a AtomicBool);

impl Drop for Unlock<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

impl<I: Iterator> Shared<I> {
    fn new(items: I) -> Self {
        Self { locked: AtomicBool::new(false), items: UnsafeCell::new(items) }
    }

    #[allow(unsafe_code)]
    fn next(&self) -> Option<I::Item> {
        while self.locked.swap(true, Ordering::Acquire) {
            while self.locked.load(Ordering::Relaxed) {
                core::hint::spin_loop();
            }
        }
        let _unlock = Unlock(&self.locked);
        // SAFETY: this thread holds the lock until `_unlock` drops, and an item cannot borrow its iterator.
        unsafe { &mut *self.items.get() }.next()
    }
}
