//! What Linux and macOS share.

use std::ffi::{CString, c_int};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::ptr::{self, NonNull};

/// Turns the -1 of a failed call into its error.
pub(super) fn check(status: c_int) -> io::Result<()> {
    if status == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub(super) fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

pub fn map(bytes: usize) -> io::Result<NonNull<u8>> {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: a new anonymous mapping at an address that the system picks aliases nothing.
    let base = unsafe { libc::mmap(ptr::null_mut(), bytes, access, flags, -1, 0) };
    NonNull::new(base.cast()).filter(|_| base != libc::MAP_FAILED).ok_or_else(io::Error::last_os_error)
}

/// # Safety
/// `mapping` is all of what one call of [`map`] returned, and is not used again.
pub unsafe fn unmap(mapping: NonNull<[u8]>) {
    // SAFETY: the caller's promise.
    unsafe { libc::munmap(mapping.as_ptr().cast(), mapping.len()) };
}

/// One `pread`.
pub fn read_at(file: &File, offset_bytes: u64, buffer: &mut [u8]) -> io::Result<usize> {
    file.read_at(buffer, offset_bytes)
}

/// One `pwrite`.
pub fn write_at(file: &File, offset_bytes: u64, buffer: &[u8]) -> io::Result<usize> {
    file.write_at(buffer, offset_bytes)
}

/// Both paths are absolute, and in one folder.
pub fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    match File::open(to.parent().unwrap_or(to))?.sync_all() {
        // Network and FUSE filesystems may have no way to sync a folder.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOTSUP)) => Ok(()),
        outcome => outcome,
    }
}

pub fn device_and_inode(path: &Path) -> io::Result<(u64, u64)> {
    path.metadata().map(|metadata| (metadata.dev(), metadata.ino()))
}
