//! Finds all the damage in a container, and mends it.

use std::path::{Path, PathBuf};

use wastenot_core::host::RecordId;

use super::checksum;
use super::drives;
use super::error::{ContainerError, Damage, Fault};
use super::folder::{self, JOURNAL, Lock, SPARE};
use super::index::Index;
use super::job::{self, Job};
use super::manifest::{DataFile, Description, Manifest, Seal, check_length};
use super::owner::take_drives;
use super::visit::{Meter, OnProgress, visit};
use super::write::{DataFiles, store_index};
use crate::file::DirectFile;

/// Reads every byte of a container and lists what is wrong. An error means that it could not be examined.
pub fn verify(folder: &Path, threads: usize, progress: OnProgress) -> Result<Vec<Damage>, ContainerError> {
    let mut found = Vec::new();
    let manifest = load_either_manifest(folder, &mut found)?;
    if let Some(index) = check_files(folder, &manifest, &mut found) {
        check_records(folder, &manifest, &index, threads, progress, &mut found)?;
    }
    Ok(found)
}

/// What a container says of itself.
#[derive(Clone, Debug)]
pub struct Summary {
    /// What the writer said of the records.
    pub description: Description,
    /// The names of the side files.
    pub side_files: Vec<String>,
    /// The size of all the data files together, once they are written.
    pub data_bytes: u64,
    /// Whether the writer came to its end.
    pub finished: bool,
}

/// Reads only the manifest, so it also answers for a container that is unfinished or damaged.
pub fn describe(folder: &Path) -> Result<Summary, ContainerError> {
    let manifest = match load_either_manifest(folder, &mut Vec::new()) {
        Err(ContainerError::Unfinished { .. }) => Manifest::load(&folder.join(SPARE)),
        other => other,
    }?;
    Ok(Summary {
        description: manifest.description,
        side_files: manifest.side_files.into_keys().collect(),
        data_bytes: manifest.data_files.iter().fold(0, |sum, file| file.bytes.saturating_add(sum)),
        finished: manifest.index.is_some(),
    })
}

/// Rebuilds just what is damaged, from the job and fill function that [`super::write()`] had. Returns what it mended.
///
/// Progress runs twice: over the records that are checked, and over those that are rebuilt.
pub fn repair<E, F>(
    folder: &Path,
    job: &Job,
    threads: usize,
    new_fill: impl Fn() -> F + Sync,
    progress: OnProgress,
) -> Result<Vec<Damage>, E>
where
    E: From<ContainerError> + Send,
    F: FnMut(RecordId, &mut [u8]) -> Result<(), E>,
{
    describe(folder)?;
    let _lock = Lock::take(folder)?;
    let mut found = Vec::new();
    let manifest = load_either_manifest(folder, &mut found)?;
    let (wanted, placed) = job.plan()?;
    manifest.require_same(&wanted, folder)?;
    manifest.require_drives(folder).map_err(ContainerError::from)?;
    take_drives(folder, &manifest)?;

    let index = match check_files(folder, &manifest, &mut found) {
        Some(index) => index,
        None => recover_index(folder, &manifest, job, placed, threads, &new_fill, progress)?,
    };
    let lost = check_records(folder, &manifest, &index, threads, progress, &mut found)?;
    if found.is_empty() {
        return Ok(found);
    }
    let lost: Vec<_> = lost.into_iter().map(|record| (record, index.entry(record))).collect();
    let absent_bytes = |(path, file): (&PathBuf, &DataFile)| {
        file.bytes.saturating_sub(path.metadata().map_or(0, |metadata| metadata.len()))
    };
    let paths = manifest.data_paths(folder);
    let needs = paths.iter().zip(&manifest.data_files).map(absent_bytes).enumerate();
    drives::require_space(folder, &manifest, needs, 0)?;

    let files = DataFiles::create(folder, &manifest)?;
    let meter = Meter::new(&lost, progress);
    visit::<_, E, _>(&lost, threads, || {
        let mut fill = new_fill();
        let (files, meter) = (&files, &meter);
        move |record, entry, buffer: &mut [u8]| {
            let padded = job::compute(&mut fill, record, entry, buffer)?;
            if checksum(padded) != entry.crc32 {
                return Err(ContainerError::SourceChanged { record }.into());
            }
            files.write(entry, padded)?;
            meter.count(entry);
            Ok(())
        }
    })?;
    files.sync()?;
    job.store_side_files(folder)?;
    store_index(folder, &index)?;
    manifest.store(folder)?;
    folder::remove_drafts(folder, &manifest)?;
    folder::remove_if_present(&folder.join(JOURNAL))?;
    Ok(found)
}

fn load_either_manifest(folder: &Path, found: &mut Vec<Damage>) -> Result<Manifest, ContainerError> {
    match (Manifest::load_finished(folder), Manifest::load(&folder.join(SPARE))) {
        (Ok(manifest), Err(ContainerError::Damaged(damage))) => {
            found.push(damage);
            Ok(manifest)
        }
        (Err(ContainerError::Damaged(damage)), Ok(spare)) if spare.index.is_some() => {
            found.push(damage);
            Ok(spare)
        }
        (manifest, _) => manifest,
    }
}

/// Checks all but the contents of the data files, and returns the index if it is sound.
fn check_files(folder: &Path, manifest: &Manifest, found: &mut Vec<Damage>) -> Option<Index> {
    found.extend(manifest.missing_drives(folder));
    found.extend(manifest.side_files.iter().filter_map(|(name, seal)| seal.read(&folder.join(name)).err()));
    for (path, file) in manifest.data_paths(folder).iter().zip(&manifest.data_files) {
        if path.parent().is_some_and(Path::is_dir) {
            found.extend(check_length(path, file.bytes).err());
        }
    }
    Index::load(folder, manifest).map_err(|damage| found.push(damage)).ok()
}

/// Returns the records that are lost. Those of a file that cannot be opened are not listed in `found` one by one.
fn check_records(
    folder: &Path,
    manifest: &Manifest,
    index: &Index,
    threads: usize,
    progress: OnProgress,
    found: &mut Vec<Damage>,
) -> Result<Vec<RecordId>, ContainerError> {
    let paths = manifest.data_paths(folder);
    let mut files = Vec::new();
    for path in &paths {
        let file = DirectFile::open(path, true).map_err(Fault::from);
        // A missing file has been listed already.
        let listed = |fault| found.extend((!matches!(fault, Fault::Missing)).then(|| Fault::of(fault, path)));
        files.push(file.map_err(listed).ok());
    }
    let originals = index.originals();
    let meter = Meter::new(&originals, progress);
    let outcomes = visit::<_, ContainerError, _>(&originals, threads, || {
        |_, entry, buffer: &mut [u8]| {
            let outcome = files[entry.file()].as_ref().map(|file| entry.read(file, buffer));
            meter.count(entry);
            Ok(outcome)
        }
    })?;
    let mut lost = Vec::new();
    for (record, outcome) in outcomes.into_iter().filter(|(_, outcome)| *outcome != Some(Ok(()))) {
        lost.push(record);
        if let Some(Err(error)) = outcome {
            found.push(Damage::Record { path: paths[index.entry(record).file()].clone(), record, error });
        }
    }
    Ok(lost)
}

/// Finds a lost index's checksums again. The manifest tells whether they are right: first those of the data
/// files as they are, and if these are damaged too, those of the records computed anew.
fn recover_index<E, F>(
    folder: &Path,
    manifest: &Manifest,
    job: &Job,
    mut index: Index,
    threads: usize,
    new_fill: impl Fn() -> F + Sync,
    progress: OnProgress,
) -> Result<Index, E>
where
    E: From<ContainerError> + Send,
    F: FnMut(RecordId, &mut [u8]) -> Result<(), E>,
{
    let files: Vec<_> = manifest.data_paths(folder).iter().map(|path| DirectFile::open(path, true)).collect();
    let originals = index.originals();
    for from_disk in [true, false] {
        let meter = Meter::new(&originals, progress);
        let checksums = visit::<_, E, _>(&originals, threads, || {
            let mut fill = new_fill();
            let (files, meter) = (&files, &meter);
            move |record, entry, buffer: &mut [u8]| {
                let padded = &mut buffer[..entry.padded_bytes()];
                let on_disk = from_disk
                    && files[entry.file()]
                        .as_ref()
                        .is_ok_and(|file| file.read_at(entry.offset_bytes(), padded).is_ok());
                if !on_disk {
                    job::compute(&mut fill, record, entry, padded)?;
                }
                meter.count(entry);
                Ok(checksum(padded))
            }
        })?;
        index.set_checksums(&job.records, checksums);
        if Some(Seal::of(&index.to_bytes())) == manifest.index {
            return Ok(index);
        }
    }
    Err(ContainerError::Mismatch { folder: folder.to_owned(), what: "another source".into() }.into())
}
