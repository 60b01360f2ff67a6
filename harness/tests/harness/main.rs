//! The one integration test binary of the harness: add a module for each subject.

mod engine_goldens;
mod kernels;
mod random_checkpoints;
mod reference_goldens;
mod same_bits;
mod text;
mod waste;
