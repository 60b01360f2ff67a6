//! An independent reference and the tests that judge the engine by it.

mod config;
mod decoded;
mod deviation;
pub mod engine;
mod fixture;
pub mod kernels;
pub mod random;
pub mod reference;
pub mod storage;

pub use decoded::decoded_model;
pub use deviation::Deviation;
pub use fixture::{Fixture, Golden};

use proptest::test_runner::{Config, RngSeed};

/// A proptest configuration that tries the same `cases` on every run and writes no files.
/// `PROPTEST_RNG_SEED` explores others.
pub fn seeded(cases: u32) -> Config {
    let defaults = Config::default();
    let rng_seed = if defaults.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { defaults.rng_seed };
    Config { cases, rng_seed, failure_persistence: None, ..defaults }
}
