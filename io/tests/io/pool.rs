use std::panic::{self, AssertUnwindSafe};
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use wastenot_core::host::Workers;
use wastenot_io::pool::{MAX_THREADS, Pool};

use crate::allocations;

fn each_task_runs_once(pool: &Pool) {
    let (next, calls, runs) = (AtomicUsize::new(0), AtomicUsize::new(0), [const { AtomicUsize::new(0) }; 64]);
    pool.run(&|| {
        calls.fetch_add(1, Relaxed);
        while let Some(task) = runs.get(next.fetch_add(1, Relaxed)) {
            task.fetch_add(1, Relaxed);
        }
    });
    assert_eq!(runs.map(AtomicUsize::into_inner), [1; 64]);
    assert!((1..=pool.threads()).contains(&calls.into_inner()));
}

/// Ends only if every thread takes part exactly once.
fn on_every_thread(pool: &Pool, job: impl Fn() + Sync) {
    let everyone = Barrier::new(pool.threads());
    pool.run(&|| {
        everyone.wait();
        job();
    });
}

#[test]
fn jobs_finish_without_allocating_on_any_number_of_threads() {
    for threads in [1, 2, 3, 32] {
        let pool = Pool::new(threads).unwrap();
        assert_eq!(pool.threads(), threads);
        // On some systems a lock allocates when it is first used.
        thread::sleep(Duration::from_millis(5));
        on_every_thread(&pool, || thread::sleep(Duration::from_millis(1)));
        let before = allocations::on_this_thread();
        (0..2000).for_each(|_| each_task_runs_once(&pool));
        assert_eq!(allocations::on_this_thread(), before);
    }
}

#[test]
fn sleeping_workers_wake_and_slow_ones_are_waited_for() {
    let (pool, caller, done) = (Pool::new(8).unwrap(), thread::current().id(), AtomicUsize::new(0));
    for round in 1..=5 {
        thread::sleep(Duration::from_millis(2));
        on_every_thread(&pool, || {
            if thread::current().id() != caller {
                thread::sleep(Duration::from_millis(2));
            }
            done.fetch_add(1, Relaxed);
        });
        assert_eq!(done.load(Relaxed), round * 8);
    }
}

#[test]
fn a_panic_reaches_the_caller_after_the_others_finish_and_the_pool_goes_on() {
    let (pool, caller) = (Pool::new(3).unwrap(), thread::current().id());
    for (on_caller, survivors) in [(true, 2), (false, 1)] {
        let finished = AtomicUsize::new(0);
        let job = || {
            assert!((thread::current().id() == caller) != on_caller, "planted");
            thread::sleep(Duration::from_millis(2));
            finished.fetch_add(1, Relaxed);
        };
        let payload = panic::catch_unwind(AssertUnwindSafe(|| on_every_thread(&pool, job))).unwrap_err();
        assert_eq!((payload.downcast_ref(), finished.into_inner()), (Some(&"planted"), survivors));
        on_every_thread(&pool, || each_task_runs_once(&pool));
    }
}

#[test]
fn several_callers_can_share_a_pool() {
    let pool = Pool::new(3).unwrap();
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (0..500).for_each(|_| each_task_runs_once(&pool)));
        }
    });
}

#[test]
fn impossible_pools_are_refused() {
    assert!(Pool::new(0).is_err() && Pool::new(MAX_THREADS + 1).is_err());
    for cpu in [1023, usize::MAX] {
        let error = Pool::on_cpus(2, &[cpu]).err().unwrap().to_string();
        assert!(error.contains(&format!("CPU {cpu}")) || cfg!(target_os = "macos"), "{error}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_cpu_list_confines_the_workers_and_the_caller() {
    let allowed = || {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
        wastenot_io::machine::parse_cpu_list(list).unwrap()
    };
    let cpu = *allowed().last().unwrap();
    assert!(Pool::on_cpus(2, &[cpu, 1023]).is_err());
    let (pool, seen) = (Pool::on_cpus(3, &[cpu]).unwrap(), std::sync::Mutex::new(Vec::new()));
    let look = || seen.lock().unwrap().push((allowed(), wastenot_io::machine::default_threads()));
    thread::scope(|scope| {
        scope.spawn(|| on_every_thread(&pool, look));
    });
    assert_eq!(seen.into_inner().unwrap(), vec![(vec![cpu], 1); 3]);
}
