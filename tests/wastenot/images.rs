//! Image files to patches, against the publisher's goldens and against Pillow.

use std::io::Cursor;

use image::{ImageFormat, RgbImage};
use safetensors::SafeTensors;
use wastenot::image::{Image, ImageError, Settings, decode, probe};

const NO_LIMIT: usize = usize::MAX;
const SAMPLES: [&str; 17] = [
    "grey.png",
    "one-bit.png",
    "grey-16-bit.png",
    "grey-alpha.png",
    "palette.png",
    "animated.png",
    "turned.png",
    "animated.gif",
    "alpha.webp",
    "animated.webp",
    "turned.webp",
    "lossy.webp",
    "baseline.jpg",
    "progressive.jpg",
    "cmyk.jpg",
    "grey.jpg",
    "turned.jpg",
];

fn fixture(path: &str) -> Vec<u8> {
    std::fs::read(format!("{}/fixtures/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn sample(name: &str) -> Vec<u8> {
    fixture(&format!("images/{name}"))
}

fn settings_with(from: &str, to: &str) -> Result<Settings, ImageError> {
    let json = String::from_utf8(fixture("k3-tiny/preprocessor_config.json")).unwrap();
    assert!(json.contains(from));
    Settings::parse(json.replacen(from, to, 1).as_bytes())
}

fn tiny_settings() -> Settings {
    Settings::parse(&fixture("k3-tiny/preprocessor_config.json")).unwrap()
}

fn release_settings() -> Settings {
    settings_with("\"in_patch_limit\": 64", "\"in_patch_limit\": 65536").unwrap()
}

/// Decodes with exactly the memory that the probe names, and checks the probe's sizes.
fn decoded(bytes: &[u8], settings: &Settings, max_patches: usize) -> Result<Image, ImageError> {
    let probed = probe(bytes, settings, max_patches)?;
    let image = decode(bytes, settings, max_patches, probed.peak_bytes)?;
    assert_eq!((probed.source_width, probed.source_height), (image.source_width, image.source_height));
    assert_eq!((probed.grid_rows, probed.grid_columns), (image.grid_rows, image.grid_columns));
    assert_eq!(image.patches.len(), image.grid_rows * image.grid_columns * 588);
    Ok(image)
}

/// The padded picture that the patches were cut from.
fn pixels(image: &Image) -> RgbImage {
    RgbImage::from_fn(14 * image.grid_columns as u32, 14 * image.grid_rows as u32, |x, y| {
        let (x, y) = (x as usize, y as usize);
        let red = (y / 14 * image.grid_columns + x / 14) * 588 + y % 14 * 14 + x % 14;
        [0, 196, 392].map(|channel| ((image.patches[red + channel] + 1.0) * 127.5).round() as u8).into()
    })
}

/// The difference from Pillow of every sample, padding included.
fn differences(name: &str) -> Vec<u8> {
    let ours = pixels(&decoded(&sample(name), &tiny_settings(), 12).unwrap());
    let pillow = image::load_from_memory(&sample(&format!("expected/{name}.png"))).unwrap().into_rgb8();
    let mut padded = RgbImage::new(pillow.width().next_multiple_of(28), pillow.height().next_multiple_of(28));
    image::imageops::replace(&mut padded, &pillow, 0, 0);
    assert_eq!(ours.dimensions(), padded.dimensions(), "{name}");
    ours.iter().zip(padded.iter()).map(|(ours, pillow)| ours.abs_diff(*pillow)).collect()
}

/// A JPEG whose header claims another size.
fn claiming(name: &str, width: u16, height: u16) -> Vec<u8> {
    let mut bytes = sample(name);
    let size = bytes.windows(5).position(|window| window == [8, 0, 61, 0, 90]).unwrap() + 1;
    bytes.splice(size..size + 4, [height, width].into_iter().flat_map(u16::to_be_bytes));
    bytes
}

#[test]
fn patches_and_pixels_equal_the_publishers() {
    let golden = fixture("k3-tiny/golden.safetensors");
    let golden = SafeTensors::deserialize(&golden).unwrap();
    let load = |name| decoded(&fixture(&format!("k3-tiny/{name}.png")), &tiny_settings(), NO_LIMIT).unwrap();

    let image = load("image");
    assert_eq!(
        (image.source_width, image.source_height, image.grid_rows, image.grid_columns),
        (131, 75, 6, 10)
    );
    let patches: Vec<u8> = image.patches.iter().flat_map(|value| value.to_le_bytes()).collect();
    assert!(patches == golden.tensor("image.patches").unwrap().data());

    for name in ["image_large", "image_alpha"] {
        let (ours, golden) = (pixels(&load(name)), golden.tensor(&format!("{name}.pixels")).unwrap());
        assert_eq!([ours.height() as usize, ours.width() as usize, 3], golden.shape());
        assert!(ours.as_raw() == golden.data(), "{name}");
    }
}

#[test]
fn every_colour_mode_animation_and_orientation_equals_pillow() {
    let worst = SAMPLES.map(|name| (name, differences(name).into_iter().max().unwrap()));
    assert_eq!(worst, SAMPLES.map(|name| (name, 0)));
}

#[test]
fn a_photo_taken_sideways_reports_its_upright_size() {
    let image = decoded(&sample("turned.jpg"), &tiny_settings(), NO_LIMIT).unwrap();
    assert_eq!((image.source_width, image.source_height), (61, 90));
}

#[test]
fn a_single_pixel_and_thin_strips_keep_their_colour() {
    for (width, height) in [(1, 1), (9000, 1), (1, 9000), (3, 700)] {
        let mut png = Cursor::new(Vec::new());
        RgbImage::from_pixel(width, height, [9, 99, 199].into())
            .write_to(&mut png, ImageFormat::Png)
            .unwrap();
        let image = decoded(png.get_ref(), &tiny_settings(), 4).unwrap();
        assert_eq!(pixels(&image)[(0, 0)].0, [9, 99, 199]);
    }
}

#[test]
fn no_size_exceeds_the_largest_patch_count() {
    let settings = release_settings();
    let sides = || (1..40).chain([64, 65, 100, 451, 482, 511, 512, 1170]).flat_map(|n| [14 * n, 14 * n + 13]);
    let files: Vec<_> = sides().flat_map(|w| sides().map(move |h| claiming("grey.jpg", w, h))).collect();
    for max_patches in [64, 1024, 4096] {
        let probes = files.iter().filter_map(|file| probe(file, &settings, max_patches).ok());
        let most = probes.map(|probed| probed.grid_rows * probed.grid_columns).max().unwrap();
        let bound = wastenot::image::most_patches(max_patches);
        assert!(most > max_patches && most <= bound, "{most} patches against a bound of {bound}");
    }
}

#[test]
fn max_patches_never_raises_the_models_limit() {
    let bytes = fixture("k3-tiny/image_large.png");
    let lowered = decoded(&bytes, &release_settings(), 64).unwrap();
    assert!(lowered == decoded(&bytes, &tiny_settings(), 4096).unwrap());
}

#[test]
fn a_48_megapixel_photo_needs_little_memory_unless_it_is_progressive() {
    let needs = |name| probe(&claiming(name, 8000, 6000), &release_settings(), 4096).unwrap().peak_bytes;
    assert!(needs("baseline.jpg") < 20 << 20);
    assert!(needs("progressive.jpg") > 8000 * 6000 * 6);
}

#[test]
fn size_and_memory_are_refused_from_the_header() {
    let settings = tiny_settings();
    let error = decode(&claiming("baseline.jpg", 60_000, 50_000), &settings, NO_LIMIT, u64::MAX).unwrap_err();
    assert!(matches!(error, ImageError::TooLarge { width: 60_000, height: 50_000 }), "{error}");

    let bytes = sample("grey.png");
    let needed = probe(&bytes, &settings, NO_LIMIT).unwrap().peak_bytes;
    let error = decode(&bytes, &settings, NO_LIMIT, needed - 1).unwrap_err();
    assert!(matches!(error, ImageError::OverMemoryLimit { needed_bytes, .. } if needed_bytes == needed));
}

#[test]
fn a_webp_chunk_cannot_claim_more_than_the_file_or_the_canvas_holds() {
    let mut long_exif = sample("turned.webp");
    let exif = long_exif.windows(4).position(|window| window == b"EXIF").unwrap();
    long_exif[exif + 7] = 0xf0;

    // The extended header of another file, stating a canvas one pixel wide, before a lossy frame.
    let mut wide_frame = [&sample("turned.webp")[..30], &sample("lossy.webp")[12..]].concat();
    let riff_bytes = wide_frame.len() as u32 - 8;
    wide_frame[4..8].copy_from_slice(&riff_bytes.to_le_bytes());
    wide_frame[20..27].fill(0);

    for bytes in [long_exif, wide_frame] {
        let message = probe(&bytes, &tiny_settings(), NO_LIMIT).unwrap_err().to_string();
        assert!(message.contains("does not fit"), "{message}");
    }
}

#[test]
fn other_formats_are_refused() {
    for bytes in [&b""[..], b"<svg/>", b"BM\0\0\0\0\0\0", b"\0\0\0\x18ftypheic"] {
        assert!(matches!(probe(bytes, &tiny_settings(), NO_LIMIT), Err(ImageError::UnknownFormat)));
    }
}

#[test]
fn a_file_cut_short_never_gives_a_different_picture() {
    let settings = tiny_settings();
    for name in SAMPLES {
        let bytes = sample(name);
        let whole = decoded(&bytes, &settings, 12).unwrap();
        for len in (0..bytes.len()).step_by(bytes.len() / 12).chain(bytes.len() - 4..bytes.len()) {
            assert!(
                decoded(&bytes[..len], &settings, 12).ok().is_none_or(|cut| cut == whole),
                "{name} at {len}"
            );
        }
    }
}

#[test]
fn damage_gives_an_error_or_a_whole_grid() {
    let settings = tiny_settings();
    let mut refused = 0;
    for name in SAMPLES {
        for step in 0..16 {
            let mut bytes = sample(name);
            let place = (step * step * 7 + 6) % bytes.len();
            bytes[place] ^= 0xa5;
            match decode(&bytes, &settings, 12, 8 << 20) {
                Ok(image) => assert_eq!(image.patches.len(), image.grid_rows * image.grid_columns * 588),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(refused > 100, "{refused}");
}

#[test]
fn settings_that_we_do_not_compute_are_refused_by_name() {
    for (from, to, named) in [
        ("\"patch_size\": 14", "\"patch_size\": 0", "patch_size"),
        ("\"merge_kernel_size\": 2", "\"merge_kernel_size\": 1", "merge_kernel_size"),
        ("\"image_std\"", "\"other\"", "image_std"),
        ("\"fixed_output_tokens\": null", "\"fixed_output_tokens\": 9", "fixed_output_tokens"),
        ("\"chessboard\"", "\"white\"", "pattern"),
        ("after_resize", "before_resize", "transparent_bg_fill_stage"),
    ] {
        let message = settings_with(from, to).unwrap_err().to_string();
        assert!(message.contains(named), "{message}");
    }
    assert_eq!(settings_with("{", "\u{feff}{\r\n").unwrap().patch_size(), 14);
}
