//! The banks of experts, and their codebooks.
//!
//! ```text
//! expert   [header] [gate's codes] [up's] [down's] [an f16 scale for each row of the three] [zeros]
//! codes    [band of 64 rows][run][row][byte]
//! book     [header] [entry][8 f16]
//! ```

use std::path::Path;

use half::f16;
use wastenot_core::host::ReadError;
use wastenot_core::layout::Layout;
use wastenot_simd::repack::{self, BAND_ROWS, RUN};
use wastenot_simd::{Code, Isa, Shape};

use super::manifest::Manifest;
use super::window::Window;
use super::{WeightFile, damaged, malformed};
use crate::container::{Fault, is_plain_name};
use crate::convert::ConvertError;
use crate::isa;

const BOOKS: &str = "codebooks.bin";
const BOOK_HEADER_BYTES: usize = 16;
const HEADER_BYTES: usize = 48;
const PAGE_BYTES: u64 = 4096;

struct Bank {
    file: WeightFile,
    stride_bytes: u64,
    first_book: u16,
    /// The books of gate, up and down, as they go at the front of each matrix.
    books: Vec<u8>,
}

pub(super) struct Experts {
    first_layer: usize,
    banks: Vec<Bank>,
    code: Code,
    shapes: [Shape; 3],
    /// Where the codes of each matrix start in an expert, where the scales start, and where they end.
    offsets: [usize; 5],
    isa: Isa,
}

fn band_bytes(shape: Shape, code: Code) -> usize {
    BAND_ROWS * shape.columns / RUN * code.bytes()
}

impl Experts {
    pub(super) fn open(
        manifest: &Manifest,
        folder: &Path,
        layout: &Layout,
        code: Code,
        want_direct: bool,
    ) -> Result<Self, ConvertError> {
        let (config, shapes) = (&layout.config, layout.expert_shapes());
        let mut offsets = [HEADER_BYTES; 5];
        for (index, &shape) in shapes.iter().enumerate() {
            offsets[index + 1] = offsets[index] + shape.rows.div_ceil(BAND_ROWS) * band_bytes(shape, code);
        }
        offsets[4] = offsets[3] + shapes.iter().map(|shape| size_of::<f16>() * shape.rows).sum::<usize>();
        if !manifest.layers.keys().copied().eq(config.dense_layers..config.layers) {
            return Err(malformed(
                &manifest.path,
                "its layers are not those that have experts in its config",
            ));
        }

        let (books, mut window) = (WeightFile::open(folder.join(BOOKS), want_direct)?, Window::default());
        let mut banks = Vec::new();
        for (layer, entry) in &manifest.layers {
            let refuse = |problem: String| Err(malformed(&manifest.path, format!("layer {layer} {problem}")));
            let (experts, stride_bytes) = (config.moe.experts, entry.bytes / config.moe.experts as u64);
            if !is_plain_name(&entry.file) {
                return refuse(format!("names {:?}, which is not a file in its folder", entry.file));
            } else if entry.experts != experts {
                return refuse(format!("has {} experts, and the config {experts}", entry.experts));
            } else if !entry.bytes.is_multiple_of(experts as u64 * PAGE_BYTES)
                || stride_bytes < offsets[4] as u64
            {
                return refuse(format!("has {} bytes, which do not suit its experts", entry.bytes));
            }
            let file = WeightFile::open(folder.join(&entry.file), want_direct)?;
            file.require(entry.bytes)?;
            let first_book = entry.codebook_base;
            let books =
                read_books(&books, &mut window, first_book.into(), code, manifest.expert_quant.entries)?;
            banks.push(Bank { file, stride_bytes, first_book, books });
        }
        Ok(Self { first_layer: config.dense_layers, banks, code, shapes, offsets, isa: isa::fastest() })
    }

    /// The bytes on disk of one expert.
    pub(super) fn stored_bytes(&self) -> usize {
        self.offsets[4]
    }

    pub(super) fn file(&self, layer: usize) -> &WeightFile {
        &self.banks[layer - self.first_layer].file
    }

    pub(super) fn files(&self) -> impl Iterator<Item = &WeightFile> {
        self.banks.iter().map(|bank| &bank.file)
    }

    pub(super) fn books_crc32(&self) -> u32 {
        let mut crc = crc32fast::Hasher::new();
        self.banks.iter().for_each(|bank| crc.update(&bank.books));
        crc.finalize()
    }

    /// Checks an expert's header and checksum, and builds its record in `out`, if there is one.
    pub(super) fn read(
        &self,
        layer: usize,
        expert: usize,
        window: &mut Window,
        mut out: Option<&mut [u8]>,
    ) -> Result<(), ReadError> {
        let bank = &self.banks[layer - self.first_layer];
        let mut at = expert as u64 * bank.stride_bytes;
        let mut view = window.until(&bank.file, at + self.stored_bytes() as u64);
        let stored_crc = self.check_header(view.get(at, HEADER_BYTES)?, layer, expert)?;
        at += HEADER_BYTES as u64;

        let mut crc = crc32fast::Hasher::new();
        let mut next = |len: usize, index: usize, place: &dyn Fn(&[u8], &mut [u8])| {
            let bytes = view.get(at, len)?;
            crc.update(bytes);
            at += len as u64;
            // Gate and up have one shape.
            out.iter_mut().for_each(|out| place(bytes, &mut out[index * self.shapes[0].bytes()..]));
            Ok(())
        };
        for (index, &shape) in self.shapes.iter().enumerate() {
            for band in 0..shape.rows.div_ceil(BAND_ROWS) {
                let place =
                    |codes: &[u8], matrix: &mut [u8]| repack::codes(self.isa, shape, band, codes, matrix);
                next(band_bytes(shape, self.code), index, &place)?;
            }
        }
        for (index, (&shape, books)) in
            self.shapes.iter().zip(bank.books.chunks(self.code.books_bytes())).enumerate()
        {
            next(size_of::<f16>() * shape.rows, index, &|scales, matrix| {
                matrix[..books.len()].copy_from_slice(books);
                for (out, &scale) in repack::row_scales(shape, matrix).iter_mut().zip(scales.as_chunks().0) {
                    *out = f16::from_le_bytes(scale).to_f32().to_le_bytes();
                }
            })?;
        }
        if crc.finalize() == stored_crc { Ok(()) } else { Err(ReadError::Corrupt) }
    }

    /// The checksum does not cover the header, so every other field must be as we expect. Returns the checksum.
    fn check_header(&self, header: &[u8], layer: usize, expert: usize) -> Result<u32, ReadError> {
        let bank = &self.banks[layer - self.first_layer];
        let words: [u32; 12] = std::array::from_fn(|at| u32::from_le_bytes(header.as_chunks().0[at]));
        let [gate, up, down, scales, _] = self.offsets.map(|offset| offset as u32);
        let (place, book) = ((layer | expert << 16) as u32, u32::from(bank.first_book) << 16);
        let (magic, pages, crc) =
            (u32::from_le_bytes(*b"WEXP"), (bank.stride_bytes / PAGE_BYTES) as u32, words[9]);
        let formats: &[u32] = if self.code == Code::Packed { &[8] } else { &[4, 5] };
        let expected = |format| [magic, place, book | format, 0, pages, gate, up, down, scales, crc, 0, 0];
        formats.iter().any(|format| words == expected(format)).then_some(crc).ok_or(ReadError::Corrupt)
    }
}

/// The books of a layer's three matrices, from number `first` on.
fn read_books(
    file: &WeightFile,
    window: &mut Window,
    first: usize,
    code: Code,
    entries: usize,
) -> Result<Vec<u8>, ConvertError> {
    let book_bytes = BOOK_HEADER_BYTES + entries * RUN * size_of::<f16>();
    let (start, len) = ((first * book_bytes) as u64, 3 * code.stages() * book_bytes);
    file.require(start + len as u64)?;
    let mut view = window.until(file, start + len as u64);
    let stored = view
        .get(start, len)
        .map_err(|error| damaged(&file.path, Fault::Unreadable(std::io::Error::other(error))))?;
    let mut values = Vec::new();
    for (number, book) in (first..).zip(stored.chunks(book_bytes)) {
        let (header, numbers) = book.split_at(BOOK_HEADER_BYTES);
        let numbers = numbers.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes));
        if !header.starts_with(b"WCBK") || header[8..12] != (entries as u32).to_le_bytes() {
            return Err(malformed(&file.path, format!("book {number} has a wrong header")));
        } else if !numbers.clone().all(f16::is_finite) {
            return Err(malformed(&file.path, format!("book {number} holds a number that is not finite")));
        }
        // WASTE reads subnormal entries as zero.
        values.extend(numbers.map(|number| if number.is_normal() { number.to_f32() } else { 0.0 }));
    }
    let mut books = vec![0; 3 * code.books_bytes()];
    for (entries, out) in
        values.as_chunks().0.chunks(code.stages() * entries).zip(books.chunks_mut(code.books_bytes()))
    {
        repack::books(code, entries, out);
    }
    Ok(books)
}
