//! A `config.json` is refused, or can be planned.
#![no_main]

use wastenot_core::{Options, Plan};
use wastenot_fuzz::{read_fixture, seed};
use wastenot_io::config::ModelConfig;
use wastenot_io::convert::Settings;

libfuzzer_sys::fuzz_target!(
    init: seed("config", ["k3", "kimi-linear", "granite"].map(|name| read_fixture(&format!("{name}-tiny/config.json")))),
    |text: &[u8]| {
        if let Ok(config) = ModelConfig::parse(text) {
            let options = Options { image_patches: 64, ..Options::new(64) };
            assert!(Plan::floor(Settings::default().expected_layout(&config), options).usage().total > 0);
        }
    }
);
