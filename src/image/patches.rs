//! The steps from file to patches: shrink, turn upright, blend, pad, normalise and cut.

use image::metadata::Orientation;
use image::{DynamicImage, Rgba, RgbaImage};

use super::file::ImageFile;
use super::resize::{Pixel, Resizer};
use super::{Image, ImageError, Settings};

/// What [`decode`] will give and take, known from a file's header alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    /// As in [`Image`].
    pub source_width: usize,
    /// As in [`Image`].
    pub source_height: usize,
    /// As in [`Image`].
    pub grid_rows: usize,
    /// As in [`Image`].
    pub grid_columns: usize,
    /// A bound on the memory that decoding takes, with the patches and without the file's own bytes.
    pub peak_bytes: u64,
}

impl Probe {
    /// Refuses an image that cannot be decoded in `limit_bytes` of memory.
    pub(crate) fn within(self, limit_bytes: u64) -> Result<Self, ImageError> {
        if self.peak_bytes > limit_bytes {
            return Err(ImageError::OverMemoryLimit { needed_bytes: self.peak_bytes, limit_bytes });
        }
        Ok(self)
    }
}

/// Reads the header of a PNG, JPEG, WebP or GIF file. `max_patches` lowers the model's own limit on patches.
pub fn probe(bytes: &[u8], settings: &Settings, max_patches: usize) -> Result<Probe, ImageError> {
    Ok(measure(&ImageFile::open(bytes)?, settings, max_patches))
}

/// Turns a PNG, JPEG, WebP or GIF file into patches. `max_patches` lowers the model's own limit on patches.
///
/// A file whose [`Probe::peak_bytes`] exceeds `memory_limit_bytes` is refused before any pixel is decoded.
pub fn decode(
    bytes: &[u8],
    settings: &Settings,
    max_patches: usize,
    memory_limit_bytes: u64,
) -> Result<Image, ImageError> {
    let file = ImageFile::open(bytes)?;
    let Probe { source_width, source_height, grid_rows, grid_columns, .. } =
        measure(&file, settings, max_patches).within(memory_limit_bytes)?;
    let size = settings.fit(file.header.size, max_patches);
    let patches = cut(&shrink_upright(file, size)?, settings, grid_rows, grid_columns);
    Ok(Image { source_width, source_height, grid_rows, grid_columns, patches })
}

/// The width and height that a prompt states, from a file's header.
pub fn source_size(bytes: &[u8]) -> Result<(u32, u32), ImageError> {
    let file = ImageFile::open(bytes)?;
    Ok(upright(&file, file.header.size).map(|side| side as u32).into())
}

fn upright(file: &ImageFile, [width, height]: [usize; 2]) -> [usize; 2] {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    match file.header.orientation {
        Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => [height, width],
        _ => [width, height],
    }
}

fn measure(file: &ImageFile, settings: &Settings, max_patches: usize) -> Probe {
    let shrunk = settings.fit(file.header.size, max_patches);
    let [source_width, source_height] = upright(file, file.header.size);
    let [grid_columns, grid_rows] = upright(file, shrunk).map(|side| settings.patches_along(side));

    // The decoder is gone before the patches are made.
    let padded_pixels = (grid_rows * grid_columns * settings.patch_size().pow(2)) as u64;
    let patch_bytes = padded_pixels * size_of::<[f32; 3]>() as u64;
    let peak_bytes = Resizer::peak_bytes(file.header.size, shrunk) + file.peak_bytes().max(patch_bytes);
    Probe { source_width, source_height, grid_rows, grid_columns, peak_bytes }
}

/// Turning comes second, when the image is small.
fn shrink_upright(file: ImageFile, size: [usize; 2]) -> Result<RgbaImage, ImageError> {
    let orientation = file.header.orientation;
    let mut resizer = Resizer::new(file.header.size, size, file.header.colour.has_alpha());
    file.read_rows(|row| resizer.push_row(row))?;
    let shrunk = RgbaImage::from_raw(size[0] as u32, size[1] as u32, resizer.finish().into_flattened());
    let mut image = DynamicImage::ImageRgba8(shrunk.expect("the resizer was given every row"));
    image.apply_orientation(orientation);
    Ok(image.into_rgba8())
}

fn blend([red, green, blue, alpha]: Pixel, background: u8) -> [u8; 3] {
    let opacity = f32::from(alpha) / 255.0;
    [red, green, blue]
        .map(|level| (opacity * f32::from(level) + (1.0 - opacity) * f32::from(background)) as u8)
}

fn cut(image: &RgbaImage, settings: &Settings, grid_rows: usize, grid_columns: usize) -> Vec<f32> {
    let side = settings.patch_size();
    let area = side * side;
    let normalised = [0, 1, 2].map(|channel| settings.normalised_levels(channel));
    let mut patches = vec![0.0; grid_rows * grid_columns * 3 * area];
    for (index, patch) in patches.chunks_exact_mut(3 * area).enumerate() {
        for place in 0..area {
            let x = index % grid_columns * side + place % side;
            let y = index / grid_columns * side + place / side;
            let colour = match image.get_pixel_checked(x as u32, y as u32) {
                Some(&Rgba(pixel)) => blend(pixel, settings.background(x, y)),
                None => [0; 3],
            };
            for (channel, level) in colour.into_iter().enumerate() {
                patch[channel * area + place] = normalised[channel][usize::from(level)];
            }
        }
    }
    patches
}
