//! Runs Mixture-of-Experts models far larger than RAM.

#[cfg(feature = "download")]
pub mod hub;
pub mod image;
pub mod text;
