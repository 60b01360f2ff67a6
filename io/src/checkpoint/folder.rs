//! A checkpoint in a folder of this machine.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use crate::file;
use crate::source::Source;

/// The files of one folder. None stays open, so any number of them can be read under any descriptor limit.
#[derive(Clone, Debug)]
pub struct Folder {
    path: PathBuf,
}

impl Folder {
    /// Fails unless `path` is a folder.
    pub fn open(path: &Path) -> io::Result<Self> {
        fs::read_dir(path)
            .and_then(|_| fs::canonicalize(path))
            .map(|path| Self { path })
            .map_err(naming(path))
    }
}

fn naming(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

impl Source for Folder {
    fn location(&self) -> String {
        self.path.display().to_string()
    }

    /// Windows may leave a file's times as they were when it is written through a mapping.
    fn stamp(&self, name: &str) -> Option<String> {
        cfg!(unix).then(|| file::stamp(&fs::metadata(self.path.join(name)).ok()?).ok()).flatten()
    }

    fn len(&self, name: &str) -> io::Result<Option<u64>> {
        let path = self.path.join(name);
        match fs::metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            other => other.map(|metadata| Some(metadata.len())).map_err(naming(&path)),
        }
    }

    fn read_at(&self, name: &str, offset_bytes: u64, buffer: &mut [u8]) -> io::Result<()> {
        let path = self.path.join(name);
        let read =
            |mut file: File| file.seek(SeekFrom::Start(offset_bytes)).and_then(|_| file.read_exact(buffer));
        File::open(&path).and_then(read).map_err(naming(&path))
    }
}
