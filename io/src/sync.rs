//! The primitives of the pool and the readers: the standard ones, or loom's models of them.
//!
//! `RUSTFLAGS="--cfg loom" cargo test -p wastenot-io --lib loom` tries their interleavings.

use std::sync::PoisonError;
#[cfg(not(all(test, loom)))]
pub use std::{
    sync::{Condvar, Mutex, MutexGuard, atomic},
    thread,
};

#[cfg(all(test, loom))]
pub use loom::{
    sync::{Condvar, Mutex, MutexGuard, atomic},
    thread,
};

/// Poison is ignored: jobs and reads run outside every lock, so their panics leave nothing half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn sleep<'a, T>(condvar: &Condvar, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
    condvar.wait(guard).unwrap_or_else(PoisonError::into_inner)
}

/// Ends a set of threads that have been told to stop, and that catch the panics of the work they are given.
pub fn join_all(threads: &mut Vec<thread::JoinHandle<()>>) {
    for thread in threads.drain(..) {
        let _ = thread.join();
    }
}
