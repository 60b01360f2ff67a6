//! From an image file to the patches that K3's vision tower takes.
//!
//! Sizes, filtering and blending are the publisher's, to the bit. Where its Pillow code would show the model
//! something other than what the user sees, we follow the user: EXIF orientation is applied, 16-bit grey is
//! scaled and not clipped, and palette images are filtered like any other. An animation gives its first frame.
//! Colour profiles are ignored.

#[cfg(feature = "images")]
mod file;
#[cfg(feature = "images")]
mod jpeg;
#[cfg(feature = "images")]
mod patches;
#[cfg(feature = "images")]
mod resize;
#[cfg(feature = "images")]
mod settings;

#[cfg(feature = "images")]
pub use {
    patches::{Probe, decode, probe, source_size},
    settings::Settings,
};

/// The file of a checkpoint that says how images are prepared.
pub const SETTINGS_FILE: &str = "preprocessor_config.json";
/// The longest side of an image that is accepted, in pixels.
pub const MAX_SIDE: usize = 65_535;
/// The most pixels that an image may have: room for a 200-megapixel camera.
pub const MAX_PIXELS: usize = 1 << 28;

/// A patch count that no image exceeds under `max_patches`, with K3's limit of 512 patches on a side.
///
/// Each side is padded to an even number of patches after the limit has been applied, which adds most to a
/// long, thin image.
pub fn most_patches(max_patches: usize) -> usize {
    const LONGEST_SIDE: usize = 512;
    (LONGEST_SIDE + 3) * (max_patches.div_ceil(LONGEST_SIDE) + 3)
}

/// An image, ready for the vision tower.
#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    /// The upright width in pixels before any resizing, which the prompt states.
    pub source_width: usize,
    /// The upright height in pixels before any resizing.
    pub source_height: usize,
    /// The number of patches from top to bottom.
    pub grid_rows: usize,
    /// The number of patches from left to right.
    pub grid_columns: usize,
    /// `[grid_rows · grid_columns, 3, patch size, patch size]`, normalised: 588 numbers a patch for K3.
    pub patches: Vec<f32>,
}

/// Why an image, or the settings for images, cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    /// The preprocessor's settings are malformed, or ask for something that we do not compute.
    #[error("preprocessor_config.json: {0}")]
    Settings(String),
    /// The bytes are in none of the formats that we read.
    #[error("not a PNG, JPEG, WebP or GIF image")]
    UnknownFormat,
    /// The file does not decode.
    #[error("the image is damaged, cut short or of an unsupported kind: {0}")]
    Damaged(String),
    /// The header states a size past [`MAX_SIDE`] or [`MAX_PIXELS`].
    #[error("the image is {width}x{height} pixels; the limit is {MAX_SIDE} a side and {MAX_PIXELS} in all")]
    TooLarge {
        /// The stated width in pixels.
        width: usize,
        /// The stated height in pixels.
        height: usize,
    },
    /// Decoding would take more memory than the caller allows.
    #[error(
        "decoding the image takes {needed_bytes} bytes of memory and {limit_bytes} are set aside for it; \
         scale it down, or save it as a baseline JPEG"
    )]
    OverMemoryLimit {
        /// What decoding would take.
        needed_bytes: u64,
        /// What the caller allows.
        limit_bytes: u64,
    },
}

#[cfg(feature = "images")]
impl ImageError {
    fn damaged(cause: impl ToString) -> Self {
        Self::Damaged(cause.to_string().trim_end().to_owned())
    }
}
