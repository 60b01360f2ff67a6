//! The host: files, threads, memory limits, containers and conversion.

pub mod source;
