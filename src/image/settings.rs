//! The publisher's preprocessing settings, and the sizes that follow from them.

use serde::Deserialize;

use super::ImageError;

/// How a model wants its images prepared.
#[derive(Clone, Debug)]
pub struct Settings(Config);

#[derive(Deserialize)]
struct ConfigFile {
    media_proc_cfg: Config,
}

#[derive(Clone, Debug, Deserialize)]
struct Config {
    patch_size: usize,
    merge_kernel_size: usize,
    in_patch_limit: usize,
    patch_limit_on_one_side: usize,
    image_mean: [f64; 3],
    image_std: [f64; 3],
    fixed_output_tokens: Option<u64>,
    transparent_bg_config: Chessboard,
    transparent_bg_fill_stage: String,
}

#[derive(Clone, Debug, Deserialize)]
struct Chessboard {
    pattern: String,
    chessboard_square_size: usize,
    chessboard_square_on_top_left: bool,
    chessboard_white_value: u8,
    chessboard_gray_value: u8,
}

impl Settings {
    /// Reads the contents of `preprocessor_config.json`.
    pub fn parse(json: &[u8]) -> Result<Self, ImageError> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let ConfigFile { media_proc_cfg: config } =
            serde_json::from_slice(json).map_err(|error| ImageError::Settings(error.to_string()))?;
        let background = &config.transparent_bg_config;
        let rules = [
            ((1..=64).contains(&config.patch_size), "patch_size must be from 1 to 64"),
            (config.merge_kernel_size == 2, "the only supported merge_kernel_size is 2"),
            (config.in_patch_limit > 0, "in_patch_limit must be positive"),
            (
                (1..=4096).contains(&config.patch_limit_on_one_side),
                "patch_limit_on_one_side must be from 1 to 4096",
            ),
            (config.image_std.iter().all(|&std| std > 0.0), "image_std must be positive"),
            (config.fixed_output_tokens.is_none(), "fixed_output_tokens is not supported"),
            (background.pattern == "chessboard", "the only supported pattern is chessboard"),
            (background.chessboard_square_size > 0, "chessboard_square_size must be positive"),
            (
                config.transparent_bg_fill_stage == "after_resize",
                "the only supported transparent_bg_fill_stage is after_resize",
            ),
        ];
        match rules.iter().find(|(holds, _)| !holds) {
            Some((_, rule)) => Err(ImageError::Settings((*rule).to_owned())),
            None => Ok(Self(config)),
        }
    }

    /// The side of a patch in pixels.
    pub fn patch_size(&self) -> usize {
        self.0.patch_size
    }

    fn patch_limit(&self, max_patches: usize) -> f64 {
        max_patches.clamp(1, self.0.in_patch_limit) as f64
    }

    /// The `[width, height]` to which an image of `size` shrinks.
    pub(super) fn fit(&self, size: [usize; 2], max_patches: usize) -> [usize; 2] {
        let longest = self.0.patch_limit_on_one_side * self.0.patch_size;
        let [columns, rows] = size.map(|side| (side / self.0.patch_size).max(1) as f64);
        let for_area = (self.patch_limit(max_patches) / (columns * rows)).sqrt();
        let scale = for_area.min(longest as f64 / size[0].max(size[1]) as f64).min(1.0);
        size.map(|side| ((side as f64 * scale) as usize).clamp(1, longest))
    }

    /// The patches along a side of `pixels`, padded so that they can be merged.
    pub(super) fn patches_along(&self, pixels: usize) -> usize {
        pixels.div_ceil(self.0.patch_size).next_multiple_of(self.0.merge_kernel_size)
    }

    /// The grey that shows through a transparent pixel.
    pub(super) fn background(&self, x: usize, y: usize) -> u8 {
        let board = &self.0.transparent_bg_config;
        let square = x / board.chessboard_square_size + y / board.chessboard_square_size;
        if square.is_multiple_of(2) == board.chessboard_square_on_top_left {
            board.chessboard_white_value
        } else {
            board.chessboard_gray_value
        }
    }

    /// The tower's input for each level of one channel, rounded at the steps where NumPy rounds.
    pub(super) fn normalised_levels(&self, channel: usize) -> [f32; 256] {
        std::array::from_fn(|level| {
            let unit = (level as f64 / 255.0) as f32;
            let centred = (f64::from(unit) - self.0.image_mean[channel]) as f32;
            (f64::from(centred) * self.0.image_std[channel].recip()) as f32
        })
    }
}
