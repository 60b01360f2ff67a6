//! The interleavings of the pool with up to three preemptions. A lost wake-up shows as a deadlock.

use loom::cell::UnsafeCell;
use loom::model::Builder;
use loom::sync::atomic::AtomicUsize;

use super::*;

/// Plain memory, so that loom reports any access that the pool leaves unordered.
#[derive(Default)]
struct Tasks {
    next: AtomicUsize,
    values: [UnsafeCell<usize>; 2],
    /// Read by every call, and written once the round is over.
    over: UnsafeCell<bool>,
}

// SAFETY: loom panics before any racing access happens.
unsafe impl Sync for Tasks {}

impl Tasks {
    fn claim(&self) {
        // SAFETY: as for `Sync`.
        assert!(!self.over.with(|over| unsafe { *over }), "a call outlived its round");
        while let Some(value) = self.values.get(self.next.fetch_add(1, Ordering::Relaxed)) {
            // SAFETY: as for `Sync`.
            value.with_mut(|value| unsafe { *value += 1 });
        }
    }

    fn check(&self) {
        // SAFETY: as for `Sync`.
        self.over.with_mut(|over| unsafe { *over = true });
        // SAFETY: as for `Sync`.
        assert_eq!(self.values.each_ref().map(|value| value.with(|value| unsafe { *value })), [1, 1]);
    }
}

fn model(threads: usize, rounds: usize, preemptions: usize) {
    let mut builder = Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(move || {
        let pool = Pool::new(threads).unwrap();
        for _ in 0..rounds {
            let tasks = Tasks::default();
            pool.run(&|| tasks.claim());
            tasks.check();
        }
    });
}

#[test]
fn a_late_worker_never_runs_a_finished_job() {
    model(2, 2, 3);
}

#[test]
fn two_workers_join_and_leave() {
    model(3, 1, 2);
}

#[test]
fn a_sleeping_worker_is_woken_for_a_job() {
    let mut builder = Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(|| {
        let (arrivals, arrived) = (Mutex::new(0), loom::sync::Condvar::new());
        Pool::new(2).unwrap().run(&|| {
            let mut arrivals = lock(&arrivals);
            *arrivals += 1;
            arrived.notify_all();
            while *arrivals < 2 {
                arrivals = crate::sync::sleep(&arrived, arrivals);
            }
        });
    });
}
