//! Tests of the host through its public interface.

mod allocations;
mod container;
mod convert;
mod file;
mod folders;
mod kills;
mod machine;
mod pages;
mod pool;
mod readers;
