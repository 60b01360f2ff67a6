//! The one integration test binary of the harness: add a module for each subject.

mod random_checkpoints;
mod reference_goldens;
mod text;
