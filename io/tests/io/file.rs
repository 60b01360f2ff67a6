use std::io::ErrorKind;
use std::{fs, thread};

use tempfile::TempDir;
use wastenot_core::host::ReadError;
use wastenot_io::RECORD_ALIGN;
use wastenot_io::file::{DirectFile, free_space, replace};
use wastenot_io::pages::Pages;

const BLOCK: u64 = RECORD_ALIGN as u64;

/// Beside the build, because the system's temporary folder is often in RAM.
fn folder() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn blocks(count: usize) -> Pages {
    let mut pages = Pages::new(count * RECORD_ALIGN).unwrap();
    pages.iter_mut().enumerate().for_each(|(index, byte)| *byte = (index % 251) as u8);
    pages
}

fn read(file: &DirectFile, offset_bytes: u64, count: usize) -> Result<Vec<u8>, ReadError> {
    let mut pages = Pages::new(count * RECORD_ALIGN).unwrap();
    file.read_at(offset_bytes, &mut pages).map(|()| pages.to_vec())
}

#[test]
fn both_modes_give_many_threads_the_same_bytes() {
    let (folder, written) = (folder(), blocks(8));
    for write_direct in [false, true] {
        let path = folder.path().join(write_direct.to_string());
        // Opening again keeps what was written.
        for (index, half) in (0..).zip(written.chunks(4 * RECORD_ALIGN)) {
            let file = DirectFile::create(&path, write_direct).unwrap();
            file.write_at(index * 4 * BLOCK, half).unwrap();
            file.sync().unwrap();
        }
        for read_direct in [false, true] {
            let file = &DirectFile::open(&path, read_direct).unwrap();
            assert!(read_direct || !file.is_direct());
            assert_eq!(file.len_bytes().unwrap(), 8 * BLOCK);
            thread::scope(|scope| {
                for (index, block) in (0..).zip(written.chunks(RECORD_ALIGN)) {
                    scope.spawn(move || assert_eq!(read(file, index * BLOCK, 1).unwrap(), block));
                }
            });
        }
    }
}

#[test]
fn a_file_cut_while_open_reads_as_truncated() {
    let folder = folder();
    let path = folder.path().join("bank");
    for direct in [false, true] {
        let writer = DirectFile::create(&path, false).unwrap();
        writer.write_at(0, &blocks(3)).unwrap();
        let file = DirectFile::open(&path, direct).unwrap();
        assert!(read(&file, BLOCK, 2).is_ok());
        for bytes in [3 * BLOCK - 1, 2 * BLOCK + 512, 2 * BLOCK, BLOCK] {
            writer.set_len(bytes).unwrap();
            assert_eq!(read(&file, BLOCK, 2), Err(ReadError::Truncated));
            assert_eq!(read(&file, 0, 1).unwrap(), *blocks(1));
        }
    }
}

#[test]
#[cfg_attr(windows, ignore = "NTFS would write 4 GiB of zeros")]
fn offsets_past_4_gib_do_not_wrap() {
    let folder = folder();
    let file = DirectFile::create(folder.path().join("sparse"), true).unwrap();
    file.write_at((4 << 30) + BLOCK, &blocks(2)).unwrap();
    assert_eq!(read(&file, (4 << 30) + BLOCK, 2).unwrap(), *blocks(2));
    assert_eq!(read(&file, BLOCK, 1).unwrap(), [0; RECORD_ALIGN]);
}

#[test]
#[should_panic(expected = "misaligned")]
fn misalignment_is_caught_where_the_system_would_allow_it() {
    let folder = folder();
    let _ = DirectFile::create(folder.path().join("bank"), false).unwrap().write_at(4096, &blocks(1));
}

#[test]
fn a_missing_file_is_not_found() {
    assert_eq!(
        DirectFile::open(folder().path().join("absent"), true).unwrap_err().kind(),
        ErrorKind::NotFound
    );
}

#[test]
fn free_space_is_known_for_a_folder_not_yet_made() {
    assert!(free_space(folder().path().join("not/yet")).unwrap() > 0);
    assert!(free_space("not-yet").unwrap() > 0);
}

#[cfg(unix)]
#[test]
fn a_pipe_is_not_replaced() {
    let folder = folder();
    let pipe = folder.path().join("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    crate::folders::assert_says(wastenot_io::file::replace(&pipe, b"text"), "not a regular file");
    assert!(!pipe.is_file());
}

#[test]
fn replacing_leaves_no_draft_whether_or_not_it_works() {
    let folder = folder();
    let (path, occupied) = (folder.path().join("manifest.json"), folder.path().join("occupied"));
    replace(&path, b"the first").unwrap();
    replace(&path, b"second").unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"second");
    fs::create_dir(&occupied).unwrap();
    assert!(replace(&occupied, b"refused").is_err());
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[cfg(target_os = "linux")]
mod linux {
    use std::os::fd::AsRawFd;
    use std::path::Path;
    use std::{mem, ptr};

    use super::*;

    /// These devices refuse `O_DIRECT`, as some filesystems do.
    #[test]
    fn a_refusal_of_direct_transfers_falls_back() {
        let (file, mut buffer) = (DirectFile::open("/dev/zero", true).unwrap(), blocks(2));
        assert!(!file.is_direct());
        file.read_at(BLOCK, &mut buffer).unwrap();
        assert!(buffer.iter().all(|&byte| byte == 0));

        let full = DirectFile::create("/dev/full", true).unwrap();
        assert_eq!(full.write_at(0, &buffer).unwrap_err().kind(), ErrorKind::StorageFull);
    }

    #[test]
    fn a_failed_read_carries_the_systems_code() {
        let folder = folder();
        assert_eq!(
            read(&DirectFile::open(folder.path(), true).unwrap(), 0, 1),
            Err(ReadError::Failed(libc::EISDIR))
        );
    }

    /// Whether any of the file is in the page cache; `None` on filesystems that may cache direct transfers.
    #[allow(unsafe_code)]
    fn is_cached(path: &Path, bytes: usize) -> Option<bool> {
        let file = fs::File::open(path).unwrap();
        // SAFETY: `statfs` is plain integers, and the mapping is new and never touched.
        unsafe {
            let mut stats: libc::statfs = mem::zeroed();
            assert_eq!(libc::fstatfs(file.as_raw_fd(), &mut stats), 0);
            let start =
                libc::mmap(ptr::null_mut(), bytes, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0);
            let cached = crate::pages::any_resident(start.cast(), bytes);
            libc::munmap(start, bytes);
            [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC].contains(&stats.f_type).then_some(cached)
        }
    }

    #[test]
    fn only_buffered_transfers_fill_the_page_cache() {
        let folder = folder();
        for direct in [true, false] {
            let path = folder.path().join(direct.to_string());
            DirectFile::create(&path, direct).unwrap().write_at(0, &blocks(8)).unwrap();
            let file = DirectFile::open(&path, direct).unwrap();
            assert_eq!(read(&file, 0, 8).unwrap(), *blocks(8));
            match is_cached(&path, 8 * RECORD_ALIGN) {
                Some(cached) => assert_eq!((file.is_direct(), cached), (direct, !direct)),
                None => eprintln!("the page cache was not checked: that needs ext4 or XFS"),
            }
        }
    }
}
