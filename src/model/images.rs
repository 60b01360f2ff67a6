//! Image files on their way into a model, and the memory that they need there.

use wastenot_core::config::Config;

use super::{ImageLimits, Options};
use crate::Error;
use crate::image::Image;
use crate::text::Files;

/// Patches to a position.
pub(super) const MERGED: usize = 4;

pub(super) fn most_patches(limits: ImageLimits, context: usize) -> usize {
    crate::image::most_patches(limits.patches).min(MERGED * context)
}

/// Decoding one file, its patches, and the embeddings of one image for each sequence.
pub(super) fn host_bytes(limits: ImageLimits, config: &Config, options: &Options) -> u64 {
    let (patches, patch_len) =
        (most_patches(limits, options.context), config.vision.map_or(0, |vision| vision.patch_len));
    let floats = patches as u64 * patch_len as u64
        + options.sequences as u64 * (patches / MERGED * config.hidden) as u64;
    limits.decoding_bytes.saturating_add(4 * floats)
}

/// What the header of a file says.
pub(super) struct Outline {
    /// Width and height in pixels.
    pub size: (u32, u32),
    pub positions: usize,
}

/// Turns files into patches.
#[cfg(feature = "images")]
pub(super) struct ImageReader {
    settings: crate::image::Settings,
    limits: ImageLimits,
}

#[cfg(feature = "images")]
impl ImageReader {
    pub fn load(files: Files, limits: ImageLimits) -> Result<Option<Self>, Error> {
        let Some(json) = files(crate::image::SETTINGS_FILE)? else { return Ok(None) };
        Ok(Some(Self { settings: crate::image::Settings::parse(&json)?, limits }))
    }

    pub fn outline(&self, file: &[u8]) -> Result<Outline, Error> {
        let probe = crate::image::probe(file, &self.settings, self.limits.patches)?
            .within(self.limits.decoding_bytes)?;
        let size = (probe.source_width as u32, probe.source_height as u32);
        Ok(Outline { size, positions: probe.grid_rows * probe.grid_columns / MERGED })
    }

    pub fn decode(&self, file: &[u8]) -> Result<Image, Error> {
        Ok(crate::image::decode(file, &self.settings, self.limits.patches, self.limits.decoding_bytes)?)
    }
}

/// Without the `images` feature there is none.
#[cfg(not(feature = "images"))]
pub(super) enum ImageReader {}

#[cfg(not(feature = "images"))]
impl ImageReader {
    pub fn load(_: Files, _: ImageLimits) -> Result<Option<Self>, Error> {
        Ok(None)
    }

    pub fn outline(&self, _: &[u8]) -> Result<Outline, Error> {
        match *self {}
    }

    pub fn decode(&self, _: &[u8]) -> Result<Image, Error> {
        match *self {}
    }
}
