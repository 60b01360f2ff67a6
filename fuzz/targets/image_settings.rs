//! A `preprocessor_config.json` is refused, or cuts an image into the patches that a probe promises.
#![no_main]

use std::sync::LazyLock;

use wastenot::image::{Settings, decode};
use wastenot_fuzz::{read_fixture, seed};

const MAX_PATCHES: usize = 16;

static IMAGE: LazyLock<Vec<u8>> = LazyLock::new(|| read_fixture("k3-tiny/image_alpha.png"));

libfuzzer_sys::fuzz_target!(
    init: seed("image_settings", [read_fixture("k3-tiny/preprocessor_config.json")]),
    |text: &[u8]| {
        let Ok(settings) = Settings::parse(text) else { return };
        let image = decode(&IMAGE, &settings, MAX_PATCHES, u64::MAX).unwrap();
        let probed = wastenot::image::probe(&IMAGE, &settings, MAX_PATCHES).unwrap();
 assert_eq!((image.grid_rows, image.grid_columns), (probed.grid_rows, probed.grid_columns));
    }
);
