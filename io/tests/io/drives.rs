//! Containers on several drives, and whose files those are.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use wastenot_core::host::RecordId;
use wastenot_io::container::{self, Container};
use wastenot_io::readers::Records;

use crate::container::{damage, drives, fill, job, read_all, repair, write, written};
use crate::folders::{assert_holds, assert_says, contents, copy_of, edit};

#[test]
fn drives_share_by_weight_and_spreading_later_gives_the_same() {
    let root = tempdir().unwrap();
    let (own, second) = (root.path().join("own"), root.path().join("second"));
    let shares = drives(&[(&own, 3.0), (&second, 1.0)]);
    write(&own, &job(), &shares).unwrap();
    read_all(&own).unwrap();
    let container = Container::open(&own, true).unwrap();
    assert_eq!(container.drives(), 2);
    for first in [0, 4, 8, 12] {
        assert_eq!((first..first + 4).map(|record| container.drive_of(RecordId(record))).sum::<usize>(), 1);
    }
    drop(container);
    let at_conversion = [contents(&own), contents(&second)];

    container::spread(&own, &drives(&[(&own, 1.0)]), 2, &|_| {}).unwrap();
    assert_holds(&own, &contents(written().path()));
    container::spread(&own, &shares, 2, &|_| {}).unwrap();
    assert_holds(&own, &at_conversion[0]);
    assert_holds(&second, &at_conversion[1]);

    fs::remove_dir_all(&second).unwrap();
    assert_says(Container::open(&own, true), "second is missing");
    assert_eq!(damage(&own).len(), 1);
    fs::create_dir(&second).unwrap();
    repair(&own);
    assert_holds(&second, &at_conversion[1]);

    container::remove(&own).unwrap();
    assert!(contents(root.path()).is_empty());
}

#[test]
fn senseless_drives_are_refused() {
    let folder = written();
    let own = folder.path();
    let spread = |shares: &[(&Path, f64)]| container::spread(own, &drives(shares), 1, &|_| {});
    assert_says(spread(&[]), "1 to 16 drives");
    assert_says(spread(&[(own, f64::NAN)]), "above zero");
    assert_says(spread(&[(own, 1.0), (&own.join("."), 1.0)]), "twice");
}

/// A container, and the folder that holds all its records.
fn spread_out() -> (TempDir, TempDir) {
    let [own, far] = [(); 2].map(|()| tempdir().unwrap());
    write(own.path(), &job(), &drives(&[(far.path(), 1.0)])).unwrap();
    (own, far)
}

#[test]
fn a_copy_of_a_spread_container_cannot_take_the_originals_files() {
    let (original, far) = spread_out();
    let copy = copy_of(original.path());
    assert_says(container::spread(copy.path(), &drives(&[(copy.path(), 1.0)]), 1, &|_| {}), "belong to");
    container::remove(copy.path()).unwrap();
    read_all(original.path()).unwrap();

    let (copy, elsewhere) = (copy_of(original.path()), tempdir().unwrap());
    let moved = elsewhere.path().join("model");
    fs::rename(original.path(), &moved).unwrap();
    assert_says(container::remove(copy.path()), "may be a copy");
    read_all(&moved).unwrap();
    container::remove(&moved).unwrap();
    assert!(!far.path().exists());
}

fn edit_mark(drive: &Path, change: impl FnOnce(&mut Value)) {
    edit(&drive.join("wastenot.owner"), |bytes| {
        let mut mark = serde_json::from_slice(bytes).unwrap();
        change(&mut mark);
        *bytes = mark.to_string().into();
    });
}

#[test]
fn a_copy_at_the_originals_path_cannot_take_its_files() {
    let ((original, far), elsewhere) = (spread_out(), tempdir().unwrap());
    let (copy, moved) = (copy_of(original.path()), elsewhere.path().join("model"));
    fs::rename(original.path(), &moved).unwrap();
    fs::rename(copy.path(), original.path()).unwrap();
    let (copy, before) = (original.path(), contents(far.path()));
    assert_says(container::remove(copy), "may be a copy");
    assert_says(container::spread(copy, &drives(&[(copy, 1.0)]), 1, &|_| {}), "may be a copy");
    assert_holds(far.path(), &before);
    read_all(&moved).unwrap();
}

#[test]
fn a_folder_that_differs_from_the_mark_in_one_respect_deletes_nothing() {
    // No test can choose a folder's inode or device, so it is the mark that changes.
    for (key, other) in [("birth", json!("1")), ("inode", json!(u64::MAX)), ("device", json!(u64::MAX))] {
        let ((original, far), elsewhere) = (spread_out(), tempdir().unwrap());
        let moved = elsewhere.path().join("model");
        fs::rename(original.path(), &moved).unwrap();
        edit_mark(far.path(), |mark| mark["identity"][key] = other);
        assert_says(container::remove(&moved), "may be a copy");
        read_all(&moved).unwrap();
        // In its old place, another device is the same drive connected anew.
        fs::rename(&moved, original.path()).unwrap();
        assert_eq!(container::remove(original.path()).is_ok(), key == "device");
    }
}

#[test]
fn a_mark_without_an_identity_opens_and_deletes_nothing() {
    let (original, far) = spread_out();
    edit_mark(far.path(), |mark| _ = mark.as_object_mut().unwrap().remove("identity"));
    assert_says(container::remove(original.path()), "may be a copy");
    read_all(original.path()).unwrap();
}

#[test]
fn a_damaged_mark_gives_nobody_the_files() {
    let (original, far) = spread_out();
    edit(&far.path().join("wastenot.owner"), Vec::clear);
    assert_says(container::remove(copy_of(original.path()).path()), "wastenot.owner cannot be read");
    read_all(original.path()).unwrap();
}

#[test]
fn a_copy_among_the_originals_data_files_cannot_take_them() {
    let (original, far) = spread_out();
    for (name, bytes) in contents(original.path()) {
        fs::write(far.path().join(name), bytes).unwrap();
    }
    assert_says(container::remove(far.path()), "belong to");
    read_all(original.path()).unwrap();
}

#[test]
fn a_container_that_was_moved_by_copying_owns_its_drives_once_their_mark_is_deleted() {
    let (original, far) = spread_out();
    let moved = copy_of(original.path());
    drop(original);
    let gather = || container::spread(moved.path(), &drives(&[(moved.path(), 1.0)]), 1, &|_| {});
    assert_says(gather(), "wastenot.owner");
    fs::remove_file(far.path().join("wastenot.owner")).unwrap();
    gather().unwrap();
    read_all(moved.path()).unwrap();
}

#[test]
fn a_former_drive_that_now_holds_another_container_is_left_alone() {
    let (stale, far) = spread_out();
    fs::remove_dir_all(far.path()).unwrap();
    write(far.path(), &job(), &[]).unwrap();
    let before = contents(far.path());
    assert_says(container::repair(stale.path(), &job(), 1, || fill, &|_| {}), "belong to");
    container::remove(stale.path()).unwrap();
    assert_holds(far.path(), &before);
}
