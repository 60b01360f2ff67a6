//! Looks at and changes the files of containers and checkpoints.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use tempfile::{TempDir, tempdir};

/// Every file of a folder, by name.
pub fn contents(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect()
}

pub fn copy_of(folder: &Path) -> TempDir {
    let copy = tempdir().unwrap();
    for (file, bytes) in contents(folder) {
        fs::write(copy.path().join(file), bytes).unwrap();
    }
    copy
}

#[track_caller]
pub fn assert_holds(folder: &Path, expected: &BTreeMap<String, Vec<u8>>) {
    let found = contents(folder);
    assert_eq!(Vec::from_iter(found.keys()), Vec::from_iter(expected.keys()));
    for (name, bytes) in &found {
        assert!(*bytes == expected[name], "{name} differs");
    }
}

pub fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[track_caller]
pub fn assert_says<T>(result: Result<T, impl ToString>, words: &str) {
    let message = result.err().expect("this should have been refused").to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}
