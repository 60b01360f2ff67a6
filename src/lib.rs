//! Runs Mixture-of-Experts models far larger than RAM.
