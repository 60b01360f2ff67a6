//! The host: files, threads, memory limits, containers and conversion.

pub mod container;
pub mod file;
pub mod isa;
pub mod machine;
mod os;
pub mod pages;
pub mod pool;
pub mod readers;
pub mod source;
mod sync;

/// Records, and the offsets, lengths and addresses of direct transfers, are multiples of this many bytes.
///
/// It covers 4 KiB sectors and Apple's 16 KiB pages.
pub const RECORD_ALIGN: usize = 16384;
