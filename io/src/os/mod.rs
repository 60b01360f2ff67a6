//! System calls. Each system's file offers the same functions; `unix` holds what Linux and macOS share.
#![allow(unsafe_code)]

#[cfg(target_os = "linux")]
mod procfs;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;
#[cfg(unix)]
mod unix;

pub use system::*;
#[cfg(unix)]
pub use unix::*;

/// The physical cores that this process may use, each counted once however many threads it runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cores {
    pub all: usize,
    /// Those that are not efficiency cores.
    pub fast: usize,
}

#[cfg(not(target_os = "macos"))]
fn unusable_cpu(cpu: usize) -> std::io::Error {
    std::io::Error::new(
        std::io::ErrorKind::InvalidInput,
        format!("CPU {cpu} is not available to this process"),
    )
}
