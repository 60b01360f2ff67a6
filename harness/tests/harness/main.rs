//! The one integration test binary of the harness: add a module for each subject.

mod text;
