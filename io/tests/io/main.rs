//! Tests of the host through its public interface.

mod allocations;
mod file;
mod machine;
mod pages;
mod pool;
mod readers;
