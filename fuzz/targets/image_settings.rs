//! A `preprocessor_config.json` is refused, or cuts an image into no more patches than it promises.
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
        assert!(image.grid_rows * image.grid_columns <= settings.largest_patch_count(MAX_PATCHES));
    }
);
