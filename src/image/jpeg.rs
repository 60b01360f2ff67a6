//! JPEG, through the decoder that the `image` crate uses. That crate's wrapper holds the whole picture in
//! memory, and paints the missing part of a truncated file grey without a word.

use image::ColorType;
use image::metadata::Orientation;
use zune_jpeg::zune_core::{bytestream::ZCursor, options::DecoderOptions};
use zune_jpeg::{JpegDecoder, ScanlineReadStatus};

use super::ImageError;
use super::file::Header;

/// Covers one row of blocks at every stage of decoding, for four components at any subsampling.
const BLOCK_ROW_BYTES_PER_COLUMN: u64 = 1024;

pub(super) struct Jpeg<'a>(JpegDecoder<ZCursor<&'a [u8]>>);

impl<'a> Jpeg<'a> {
    pub(super) fn open(bytes: &'a [u8]) -> Result<(Self, Header), ImageError> {
        // Stray bytes between headers are common and harmless; faults in the picture's data are not.
        let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options.set_strict_mode(false));
        decoder.decode_headers().map_err(ImageError::damaged)?;
        decoder.set_options(options.set_strict_mode(true));

        let no_frame = || ImageError::damaged("it has no frame header");
        let (width, height) = decoder.dimensions().ok_or_else(no_frame)?;
        let mut decoder_bytes = bytes.len() as u64 + BLOCK_ROW_BYTES_PER_COLUMN * width as u64;
        if decoder.buffers_all_coefficients() == Some(true) {
            // A progressive file takes two copies of an i16 for each sample and a mask for each block.
            let planes = decoder.raw_output().layout().ok_or_else(no_frame)?;
            decoder_bytes += planes.iter().map(|plane| plane.byte_size as u64 * 9 / 2).sum::<u64>();
        }
        let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
        let header = Header {
            size: [width, height],
            colour: ColorType::Rgb8,
            orientation: orientation.unwrap_or(Orientation::NoTransforms),
            decoder_bytes,
        };
        Ok((Self(decoder), header))
    }

    pub(super) fn read_rows(
        mut self,
        [width, height]: [usize; 2],
        mut take: impl FnMut(&[u8]),
    ) -> Result<(), ImageError> {
        let mut row = vec![0; 3 * width];
        let mut scanlines = self.0.scanline_output();
        for _ in 0..height {
            match scanlines.read_scanlines(&mut row, 3 * width).map_err(ImageError::damaged)? {
                ScanlineReadStatus::RowsProcessed { rows: 1 } => take(&row),
                _ => return Err(ImageError::damaged("it ends before its last row")),
            }
        }
        Ok(())
    }
}
