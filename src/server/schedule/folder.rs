//! Snapshots on disk. A file's name holds its model, its length and a hash of its input, so that finding one
//! reads nothing. The name is only a hint: what counts is the input in the file, once it has been verified.

use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::PathBuf;
use std::time::SystemTime;

use super::cuts::LEAST_GAIN;
use super::snapshots::saved_bytes;
use crate::server::Settings;
use crate::{Error, Input, Model};

#[derive(Clone, Copy, PartialEq)]
struct Key {
    len: usize,
    hash: u64,
}

/// Hashes ever longer prefixes of an input, reading it once.
struct Keys<'a> {
    input: &'a Input,
    hasher: DefaultHasher,
    len: usize,
    images: usize,
}

impl<'a> Keys<'a> {
    fn new(input: &'a Input) -> Self {
        Self { input, hasher: DefaultHasher::new(), len: 0, images: 0 }
    }

    fn at(&mut self, len: usize) -> Key {
        for position in self.len..len {
            self.input.tokens[position].hash(&mut self.hasher);
            if let Some(image) =
                self.input.images.get(self.images).filter(|image| image.positions.start == position)
            {
                image.file.hash(&mut self.hasher);
                self.images += 1;
            }
        }
        self.len = len;
        Key { len, hash: self.hasher.finish() }
    }
}

struct Entry {
    key: Key,
    bytes: u64,
    used: SystemTime,
}

pub(super) struct Folder {
    path: PathBuf,
    /// The start of the names of this model's files. No others are touched.
    stem: String,
    limit_bytes: u64,
    log: fn(&str),
    /// Shortest first.
    entries: Vec<Entry>,
}

impl Folder {
    pub fn open(model: &Model, settings: &Settings) -> Result<Option<Self>, Error> {
        let Some(path) = settings.snapshot_folder.clone() else { return Ok(None) };
        let mode = if model.memory().engine.options().exact { "exact" } else { "fast" };
        let stem = format!("{:016x}-{mode}-", model.files().fingerprint());
        let (limit_bytes, log) = (settings.snapshot_folder_bytes, settings.log);
        let mut folder = Self { path, stem, limit_bytes, log, entries: Vec::new() };
        folder
            .scan()
            .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", folder.path.display())))?;
        folder.make_room(0);
        Ok(Some(folder))
    }

    fn scan(&mut self) -> io::Result<()> {
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(true).create(&self.path)?;
        for file in fs::read_dir(&self.path)? {
            let file = file?;
            if let Some(key) = file.file_name().to_str().and_then(|name| self.key_of(name)) {
                let metadata = file.metadata()?;
                self.entries.push(Entry { key, bytes: metadata.len(), used: metadata.modified()? });
            }
        }
        self.entries.sort_by_key(|entry| entry.key.len);
        Ok(())
    }

    fn file(&self, key: Key) -> PathBuf {
        self.path.join(format!("{}{}-{:016x}.state", self.stem, key.len, key.hash))
    }

    fn key_of(&self, name: &str) -> Option<Key> {
        let (len, hash) = name.strip_prefix(&self.stem)?.strip_suffix(".state")?.split_once('-')?;
        Some(Key { len: len.parse().ok()?, hash: u64::from_str_radix(hash, 16).ok()? })
    }

    /// The longest file of `least` to `most` positions that is named for a prefix of `input`.
    fn longest(&self, input: &Input, least: usize, most: usize) -> Option<usize> {
        let (mut keys, mut best) = (Keys::new(input), None);
        for (index, Entry { key, .. }) in self.entries.iter().enumerate() {
            if (least..=most).contains(&key.len) && keys.at(key.len) == *key {
                best = Some(index);
            }
        }
        best
    }

    /// Whether it gave the sequence a start of `input`, of at least `least` positions.
    pub fn load(&mut self, model: &mut Model, sequence: usize, input: &Input, least: usize) -> bool {
        while let Some(index) = self.longest(input, least, input.len() - 1) {
            let key = self.entries[index].key;
            match model.load_state(sequence, self.file(key)) {
                Ok(_) if model.reusable(sequence, input) == key.len => {
                    let now = SystemTime::now();
                    self.entries[index].used = now;
                    // Only the order of eviction after a restart depends on this.
                    _ = File::options()
                        .write(true)
                        .open(self.file(key))
                        .and_then(|file| file.set_modified(now));
                    return true;
                }
                Ok(_) => {}
                Err(error) => (self.log)(&format!("dropping a snapshot: {error}")),
            }
            self.remove(index);
        }
        false
    }

    /// Writes a sequence, if that is enough of a gain. A failure only costs time later.
    pub fn save(&mut self, model: &Model, sequence: usize) {
        let held = model.held(sequence);
        let Some(too_near) = held.len().checked_sub(LEAST_GAIN) else { return };
        let bytes = saved_bytes(model, held);
        if bytes > self.limit_bytes || self.longest(held, too_near + 1, held.len()).is_some() {
            return;
        }
        self.make_room(bytes);
        let key = Keys::new(held).at(held.len());
        match model.save_state(sequence, self.file(key), &[]) {
            Ok(()) => {
                let index = self.entries.partition_point(|entry| entry.key.len < key.len);
                self.entries.insert(index, Entry { key, bytes, used: SystemTime::now() });
            }
            Err(error) => (self.log)(&format!("cannot save a snapshot: {error}")),
        }
    }

    fn make_room(&mut self, bytes: u64) {
        while self.entries.iter().map(|entry| entry.bytes).sum::<u64>() + bytes > self.limit_bytes
            && let Some(oldest) = (0..self.entries.len()).min_by_key(|&index| self.entries[index].used)
        {
            self.remove(oldest);
        }
    }

    fn remove(&mut self, index: usize) {
        let key = self.entries.remove(index).key;
        // If it is gone already, so much the better.
        _ = fs::remove_file(self.file(key));
    }
}
