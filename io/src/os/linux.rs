//! Linux.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::ptr::NonNull;
use std::{io, mem};

use super::unix::{c_path, check};

/// Asks for huge pages, which only whole aligned ones inside the range become, and keeps the range out of forks,
/// since a fork during a direct read can corrupt it. A refusal only loses the benefit.
///
/// # Safety
/// `range` is anonymous memory that the caller owns, and no forked child uses it.
pub unsafe fn advise_for_direct_reads(range: NonNull<[u8]>) {
    for advice in [libc::MADV_HUGEPAGE, libc::MADV_DONTFORK] {
        // SAFETY: neither advice changes the bytes in this process.
        unsafe { libc::madvise(range.as_ptr().cast(), range.len(), advice) };
    }
}

pub fn open(options: &OpenOptions, path: &Path, direct: bool) -> io::Result<File> {
    options.clone().custom_flags(if direct { libc::O_DIRECT } else { 0 }).open(path)
}

pub fn free_space(folder: &Path) -> io::Result<u64> {
    // SAFETY: the struct is plain integers.
    let mut stats: libc::statvfs64 = unsafe { mem::zeroed() };
    // SAFETY: the path ends in a NUL, and `stats` has the type that the call fills.
    check(unsafe { libc::statvfs64(c_path(folder)?.as_ptr(), &mut stats) })?;
    Ok(stats.f_bavail.saturating_mul(stats.f_frsize as _))
}
