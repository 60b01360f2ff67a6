//! Unaligned stretches of a file, through aligned reads into a small buffer.

use std::ops::Range;

use wastenot_core::host::ReadError;

use super::WeightFile;
use crate::RECORD_ALIGN;
use crate::pages::Pages;

/// Each reader thread holds this much beside the planned memory. Eight such reads keep a disk busy.
pub(super) const WINDOW_BYTES: usize = 1536 << 10;

/// The buffer. It grows only for a stretch that is longer.
#[derive(Default)]
pub(super) struct Window(Option<Pages>);

/// A window that moves over one part of a file.
pub(super) struct View<'a> {
    pages: &'a mut Option<Pages>,
    file: &'a WeightFile,
    held: Range<u64>,
    end: u64,
}

impl Window {
    /// Reads will go ahead as far as `end`, which is within the file.
    pub(super) fn until<'a>(&'a mut self, file: &'a WeightFile, end: u64) -> View<'a> {
        View { pages: &mut self.0, file, held: 0..0, end }
    }
}

impl View<'_> {
    pub(super) fn get(&mut self, offset_bytes: u64, len: usize) -> Result<&[u8], ReadError> {
        let end = offset_bytes + len as u64;
        if offset_bytes < self.held.start || end > self.held.end {
            let start = offset_bytes - offset_bytes % RECORD_ALIGN as u64;
            let wanted = ((start + WINDOW_BYTES as u64).min(self.end).max(end) - start) as usize;
            let padded = wanted.next_multiple_of(RECORD_ALIGN);
            let pages = match self.pages.take().filter(|pages| pages.len() >= padded) {
                Some(pages) => pages,
                None => Pages::new(padded.max(WINDOW_BYTES))
                    .map_err(|error| ReadError::Failed(error.raw_os_error().unwrap_or_default()))?,
            };
            self.held = 0..0;
            self.file.file.read_front(start, &mut self.pages.insert(pages)[..padded], wanted)?;
            self.held = start..start + wanted as u64;
        }
        Ok(&self.pages.as_deref().unwrap_or_default()[(offset_bytes - self.held.start) as usize..][..len])
    }
}
