//! What this machine offers: memory, cores, and the rates of its RAM and drives.

mod rates;

use std::num::NonZero;
use std::{io, thread};

pub use self::rates::{ram_read_rate, record_read_rate};
use crate::os::{self, Cores};
use crate::pool::MAX_THREADS;

/// With fewer fast cores than this, efficiency cores are much of the machine, and are used too.
const ENOUGH_FAST_CORES: usize = 4;

/// Linux can be built for no more CPUs than this.
const MAX_CPUS: usize = 8192;

/// The bytes that this process can still take without paging or being killed, under every enclosing cgroup.
pub fn available_memory() -> io::Result<u64> {
    os::available_memory()
}

/// The bytes of RAM in the machine.
pub fn physical_memory() -> io::Result<u64> {
    os::physical_memory()
}

/// The most bytes that this process has had in RAM at once.
pub fn peak_resident_memory() -> io::Result<u64> {
    os::peak_resident_memory()
}

/// One thread for each fast physical core that this process may use, within its cgroup's CPU quota.
pub fn default_threads() -> usize {
    threads_for(os::cores().ok(), thread::available_parallelism().map_or(1, NonZero::get))
}

fn threads_for(cores: Option<Cores>, quota: usize) -> usize {
    let cores = cores.map(|Cores { all, fast }| if fast >= ENOUGH_FAST_CORES { fast } else { all });
    cores.unwrap_or(quota).min(quota).clamp(1, MAX_THREADS)
}

/// The CPUs of a list such as `0-3,8`, in ascending order and each once.
pub fn parse_cpu_list(list: &str) -> io::Result<Vec<usize>> {
    let number = |text: &str| text.trim().parse::<usize>().ok().filter(|&cpu| cpu < MAX_CPUS);
    let mut listed = [false; MAX_CPUS];
    for item in list.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        match (number(first), number(last)) {
            (Some(first), Some(last)) if first <= last => listed[first..=last].fill(true),
            _ => {
                let message =
                    format!("{item:?} is not a CPU below {MAX_CPUS} or a rising range, as in 0-3,8");
                return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
            }
        }
    }
    Ok((0..MAX_CPUS).filter(|&cpu| listed[cpu]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_follow_fast_cores_and_the_quota() {
        let threads = |all, fast, quota| threads_for(Some(Cores { all, fast }), quota);
        assert_eq!(threads(16, 16, 32), 16);
        assert_eq!(threads(24, 8, 32), 8);
        assert_eq!(threads(10, 2, 12), 10);
        assert_eq!(threads(64, 64, 3), 3);
        assert_eq!(threads(0, 0, 1), 1);
        assert_eq!(threads_for(None, 6), 6);
    }
}
