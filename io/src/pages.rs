//! Memory taken straight from the system, aligned for direct reads.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::{fmt, io, slice};

use crate::{RECORD_ALIGN, os};

const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Zeroed bytes that take physical memory only once they are touched, and return it when dropped.
///
/// They start at a multiple of [`RECORD_ALIGN`]. Large ones use huge pages where the system offers them.
pub struct Pages {
    /// Longer than `bytes` by one alignment. The excess is never touched, so it costs only addresses.
    mapping: NonNull<[u8]>,
    bytes: NonNull<[u8]>,
}

// SAFETY: `Pages` owns its mapping as a `Box<[u8]>` owns its bytes.
unsafe impl Send for Pages {}
// SAFETY: as above; a shared reference only reads.
unsafe impl Sync for Pages {}

impl Pages {
    /// Maps exactly `bytes` bytes.
    pub fn new(bytes: usize) -> io::Result<Self> {
        let align = if bytes >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { RECORD_ALIGN };
        let mapped_bytes = bytes.checked_add(align).ok_or(io::ErrorKind::OutOfMemory)?;
        isize::try_from(mapped_bytes).map_err(|_| io::ErrorKind::OutOfMemory)?;
        let base = os::map(mapped_bytes)?;
        let padding = base.addr().get().wrapping_neg() % align;
        // SAFETY: `padding < align`, so the result and `bytes` more lie inside the mapping.
        let start = unsafe { base.add(padding) };
        let pages = Self {
            mapping: NonNull::slice_from_raw_parts(base, mapped_bytes),
            bytes: NonNull::slice_from_raw_parts(start, bytes),
        };
        #[cfg(target_os = "linux")]
        // SAFETY: the range is ours alone, and no child of a fork looks at it.
        unsafe {
            os::advise_for_direct_reads(pages.bytes);
        }
        Ok(pages)
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the system zeroed these bytes, and they stay mapped until `drop`.
        unsafe { slice::from_raw_parts(self.bytes.cast().as_ptr(), self.bytes.len()) }
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` excludes every other borrow.
        unsafe { self.bytes.as_mut() }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole of what `os::map` returned, and every borrow of it has ended.
        unsafe { os::unmap(self.mapping) }
    }
}

impl fmt::Debug for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pages({} bytes)", self.bytes.len())
    }
}
