//! An image file of any supported format: its header at once, then its rows as 8-bit RGBA.

use std::io::Cursor;

use image::codecs::{gif::GifDecoder, png::PngDecoder, webp::WebPDecoder};
use image::metadata::Orientation;
use image::{ColorType, ImageDecoder, ImageFormat, ImageResult, Limits};

use super::jpeg::Jpeg;
use super::resize::Pixel;
use super::{ImageError, MAX_PIXELS, MAX_SIDE};

/// Room for a decoder's tables and for metadata that grows when it is unpacked.
const DECODER_TABLE_BYTES: u64 = 4 << 20;

pub(super) struct Header {
    /// `[width, height]` as stored, before `orientation`.
    pub(super) size: [usize; 2],
    pub(super) colour: ColorType,
    pub(super) orientation: Orientation,
    /// The memory that the format's decoder needs for this file, apart from its tables.
    pub(super) decoder_bytes: u64,
}

enum Decoder<'a> {
    Jpeg(Box<Jpeg<'a>>),
    WholeFrame(Box<dyn ImageDecoder + 'a>),
}

pub(super) struct ImageFile<'a> {
    pub(super) header: Header,
    decoder: Decoder<'a>,
}

fn limited_to(bytes: u64) -> Limits {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(bytes);
    limits
}

impl<'a> ImageFile<'a> {
    pub(super) fn open(bytes: &'a [u8]) -> Result<Self, ImageError> {
        let file = match image::guess_format(bytes) {
            Ok(ImageFormat::Jpeg) => {
                let (jpeg, header) = Jpeg::open(bytes)?;
                Ok(Self { header, decoder: Decoder::Jpeg(Box::new(jpeg)) })
            }
            Ok(ImageFormat::Png) => Self::open_png(bytes),
            Ok(ImageFormat::WebP) => {
                let decoder = WebPDecoder::new(Cursor::new(bytes)).map_err(ImageError::damaged)?;
                check_webp_chunks(bytes, decoder.dimensions())
                    .ok_or_else(|| ImageError::damaged("a chunk does not fit the file or the canvas"))?;
                Self::open_webp(decoder, bytes)
            }
            Ok(ImageFormat::Gif) => Self::open_gif(bytes),
            _ => return Err(ImageError::UnknownFormat),
        }
        .map_err(ImageError::damaged)?;
        match file.header.size {
            [0, _] | [_, 0] => Err(ImageError::damaged("it has no pixels")),
            [width, height] if width.max(height) > MAX_SIDE || width * height > MAX_PIXELS => {
                Err(ImageError::TooLarge { width, height })
            }
            _ => Ok(file),
        }
    }

    fn open_png(bytes: &'a [u8]) -> ImageResult<Self> {
        let limits = limited_to(bytes.len() as u64 + DECODER_TABLE_BYTES);
        Self::whole_frame(PngDecoder::with_limits(Cursor::new(bytes), limits)?, bytes, 0)
    }

    fn open_webp(decoder: WebPDecoder<Cursor<&'a [u8]>>, bytes: &[u8]) -> ImageResult<Self> {
        // A still may need its YUV planes and an alpha plane that is decoded as RGBA; an animation adds a
        // canvas and a frame.
        let spare_bytes_per_pixel = match (decoder.has_animation(), decoder.color_type().has_alpha()) {
            (true, _) => 16,
            (false, true) => 8,
            (false, false) => 5,
        };
        Self::whole_frame(decoder, bytes, spare_bytes_per_pixel)
    }

    fn open_gif(bytes: &'a [u8]) -> ImageResult<Self> {
        // A frame that does not span the canvas is decoded apart, as indices and then as RGBA.
        let mut decoder = GifDecoder::new(Cursor::new(bytes))?;
        decoder.set_limits(limited_to(decoder.total_bytes() + DECODER_TABLE_BYTES))?;
        Self::whole_frame(decoder, bytes, 5)
    }

    fn whole_frame(
        mut decoder: impl ImageDecoder + 'a,
        bytes: &[u8],
        spare_bytes_per_pixel: u64,
    ) -> ImageResult<Self> {
        let (width, height) = decoder.dimensions();
        let colour = decoder.color_type();
        let bytes_per_pixel = u64::from(colour.bytes_per_pixel()) + spare_bytes_per_pixel;
        // Decoders also keep a few rows of their own, and may copy the file's chunks.
        let rows = u64::from(height) + 16;
        let frame_bytes = (u64::from(width) * bytes_per_pixel).saturating_mul(rows);
        let header = Header {
            size: [width as usize, height as usize],
            colour,
            orientation: decoder.orientation()?,
            decoder_bytes: frame_bytes.saturating_add(bytes.len() as u64),
        };
        Ok(Self { header, decoder: Decoder::WholeFrame(Box::new(decoder)) })
    }

    /// A bound on the memory that `read_rows` takes.
    pub(super) fn peak_bytes(&self) -> u64 {
        self.header.decoder_bytes + DECODER_TABLE_BYTES
    }

    /// Hands over every row from top to bottom, as stored.
    pub(super) fn read_rows(self, mut take: impl FnMut(&mut [Pixel])) -> Result<(), ImageError> {
        let Header { size: [width, height], colour, .. } = self.header;
        let mut row = vec![[0; 4]; width];
        let take_samples = |samples: &[u8]| {
            to_rgba(samples, colour, &mut row);
            take(&mut row);
        };
        match self.decoder {
            Decoder::Jpeg(jpeg) => jpeg.read_rows([width, height], take_samples),
            Decoder::WholeFrame(decoder) => {
                let row_bytes = width * usize::from(colour.bytes_per_pixel());
                let mut frame = vec![0; row_bytes * height];
                decoder.read_image_boxed(&mut frame).map_err(ImageError::damaged)?;
                frame.chunks_exact(row_bytes).for_each(take_samples);
                Ok(())
            }
        }
    }
}

/// The decoder allocates what a chunk claims, in bytes or in pixels, before it checks the claim.
fn check_webp_chunks(bytes: &[u8], (width, height): (u32, u32)) -> Option<()> {
    let riff_bytes = u32::from_le_bytes(*bytes.get(4..)?.first_chunk()?) as usize;
    let mut rest = bytes.get(12..bytes.len().min(riff_bytes.saturating_add(8)))?;
    while let Some((&[kind @ .., len_0, len_1, len_2, len_3], after)) = rest.split_first_chunk::<8>() {
        let chunk = after.get(..u32::from_le_bytes([len_0, len_1, len_2, len_3]) as usize)?;
        let side = |at: usize| Some(u32::from(u16::from_le_bytes(*chunk.get(at..)?.first_chunk()?) & 0x3fff));
        if &kind == b"VP8 " && (side(6)? > width || side(8)? > height) {
            return None;
        }
        // An animation's frame holds more chunks after a header of its own.
        let skipped = if &kind == b"ANMF" { 16 } else { chunk.len().next_multiple_of(2) };
        rest = after.get(skipped..).unwrap_or_default();
    }
    Some(())
}

fn to_rgba(samples: &[u8], colour: ColorType, row: &mut [Pixel]) {
    match colour.channel_count() {
        1 => convert(samples, row, |[grey]| [grey, grey, grey, 255]),
        2 => convert(samples, row, |[grey, alpha]| [grey, grey, grey, alpha]),
        3 => convert(samples, row, |[red, green, blue]| [red, green, blue, 255]),
        _ => convert(samples, row, |pixel| pixel),
    }
}

/// Samples have 8 or 16 bits. Like Pillow, we keep the high byte of the latter.
fn convert<const CHANNELS: usize>(
    samples: &[u8],
    row: &mut [Pixel],
    widen: impl Fn([u8; CHANNELS]) -> Pixel,
) {
    if samples.len() == CHANNELS * row.len() {
        for (pixel, &levels) in row.iter_mut().zip(samples.as_chunks().0) {
            *pixel = widen(levels);
        }
    } else {
        for (pixel, levels) in row.iter_mut().zip(samples.as_chunks().0.as_chunks().0) {
            *pixel = widen(levels.map(|level| (u16::from_ne_bytes(level) >> 8) as u8));
        }
    }
}
