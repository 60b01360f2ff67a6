//! The one integration test binary of the harness: add a module for each subject.

mod kernels;
mod random_checkpoints;
mod reference_goldens;
mod text;
