//! System calls. Each system's file offers the same functions; `unix` holds what Linux and macOS share.
#![allow(unsafe_code)]

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;
#[cfg(unix)]
mod unix;

pub use system::*;
#[cfg(unix)]
pub use unix::*;
