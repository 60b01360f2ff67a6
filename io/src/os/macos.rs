//! macOS.

use std::fs::{File, OpenOptions};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::{io, mem};

use super::unix::{c_path, check};

pub fn open(options: &OpenOptions, path: &Path, direct: bool) -> io::Result<File> {
    let file = options.open(path)?;
    if direct {
        for (command, value) in [(libc::F_NOCACHE, 1), (libc::F_RDAHEAD, 0)] {
            // SAFETY: the descriptor is open, and both commands take an integer.
            check(unsafe { libc::fcntl(file.as_raw_fd(), command, value) })?;
        }
    }
    Ok(file)
}

/// Uses `statfs`, because the block counts of `statvfs` have only 32 bits here.
pub fn free_space(folder: &Path) -> io::Result<u64> {
    // SAFETY: the struct is plain integers.
    let mut stats: libc::statfs = unsafe { mem::zeroed() };
    // SAFETY: the path ends in a NUL, and `stats` has the type that the call fills.
    check(unsafe { libc::statfs(c_path(folder)?.as_ptr(), &mut stats) })?;
    Ok(stats.f_bavail.saturating_mul(stats.f_bsize.into()))
}
