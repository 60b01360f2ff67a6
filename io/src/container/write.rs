//! Writes a container so that the work can be cut short anywhere and taken up again.
//!
//! The journal is an array of checksums, one a record, each set once its record is written. A rerun believes a
//! record only after reading it back, so nothing has to reach the disk in any order until the manifest does.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use wastenot_core::host::RecordId;

use super::checksum;
use super::drives::{self, Drive};
use super::error::{At, ContainerError};
use super::folder::{self, INDEX, JOURNAL, Lock, MANIFEST, SPARE};
use super::index::{Entry, Index};
use super::job::{self, Job};
use super::manifest::{Manifest, Seal, Stamp};
use super::owner::take_drives;
use super::read::Container;
use super::visit::{Meter, OnProgress, visit};
use crate::file::{self, DirectFile};

/// What [`write()`] had to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It wrote the container, or the rest of it.
    Written,
    /// The folder already held this very container.
    AlreadyThere,
}

/// Makes `folder` hold `job`, doing only what earlier runs left undone.
///
/// Each thread calls `new_fill` once, and then has its result compute records into zeroed buffers of their exact
/// length. A record must come out the same every time. With no `drives`, a new container lies wholly in `folder`
/// and an old one stays where it is.
///
/// Records of an earlier run are compared with the source first, unless the job's [`Stamp`] vouches for them.
pub fn write<E, F>(
    folder: &Path,
    job: &Job,
    drives: &[Drive],
    threads: usize,
    new_fill: impl Fn() -> F + Sync,
    progress: OnProgress,
) -> Result<Outcome, E>
where
    E: From<ContainerError> + Send,
    F: FnMut(RecordId, &mut [u8]) -> Result<(), E>,
{
    let (wanted, mut index) = job.plan()?;
    let stamp = job.description.source_stamp;
    let Some((_lock, mut manifest)) = begin(folder, job, &wanted, drives)? else {
        let manifest = Manifest::load_finished(folder)?;
        manifest.require_same(&wanted, folder)?;
        Container::open(folder, false)?;
        if !stamp.vouches_for(manifest.description.source_stamp) {
            let stored = Index::load(folder, &manifest).map_err(ContainerError::from)?.originals();
            require_same_records(folder, &stored, threads, &new_fill, progress)?;
            // The note only saves time, so a folder that is read-only or busy goes without.
            let _ = note_stamp(folder, manifest, stamp);
        }
        if !drives.is_empty() {
            drives::spread(folder, drives, threads, progress)?;
        }
        return Ok(Outcome::AlreadyThere);
    };
    let files = DataFiles::create(folder, &manifest)?;
    let journal = Journal::open(folder)?;
    let originals = index.originals();
    let mut meter = Meter::new(&originals, progress);

    let found = visit::<_, ContainerError, _>(&originals, threads, || {
        |record, entry, buffer: &mut [u8]| {
            let noted = journal.noted(record).map(|crc32| entry.with_checksum(crc32));
            let whole = noted.filter(|entry| entry.read(&files.files[entry.file()], buffer).is_ok());
            Ok(whole.inspect(|&entry| meter.count(entry)))
        }
    })?;
    let (mut kept, mut missing) = (Vec::new(), Vec::new());
    for (&planned, (record, whole)) in originals.iter().zip(found) {
        match whole {
            Some(entry) => kept.push((record, entry)),
            None => missing.push(planned),
        }
    }
    if !kept.is_empty() && !stamp.vouches_for(manifest.description.source_stamp) {
        require_same_records(folder, &kept, threads, &new_fill, progress)?;
        meter = Meter::new(&missing, progress);
    }
    if manifest.description != job.description {
        // Before any record comes from this source, so that the earlier one is no longer taken on trust.
        manifest.description = job.description.clone();
        manifest.store_as(&folder.join(SPARE))?;
    }
    let needs = missing.iter().map(|(_, entry)| (entry.file(), entry.padded_bytes() as u64));
    drives::require_space(folder, &manifest, needs, job.small_files_bytes())?;

    let written = visit::<_, E, _>(&missing, threads, || {
        let mut fill = new_fill();
        let (files, journal, meter) = (&files, &journal, &meter);
        move |record, entry, buffer: &mut [u8]| {
            let padded = job::compute(&mut fill, record, entry, buffer)?;
            let crc32 = checksum(padded);
            files.write(entry, padded)?;
            journal.note(record, crc32)?;
            meter.count(entry);
            Ok(crc32)
        }
    })?;
    files.sync()?;
    drop(journal);

    let kept = kept.into_iter().map(|(record, entry)| (record, entry.crc32));
    index.set_checksums(&job.records, kept.chain(written));
    job.store_side_files(folder)?;
    manifest.index = Some(store_index(folder, &index)?);
    manifest.store_as(&folder.join(MANIFEST))?;
    tidy(folder, &manifest)?;
    Ok(Outcome::Written)
}

/// Computes `stored` records again, and refuses unless each has its checksum.
fn require_same_records<E, F>(
    folder: &Path,
    stored: &[(RecordId, Entry)],
    threads: usize,
    new_fill: impl Fn() -> F + Sync,
    progress: OnProgress,
) -> Result<(), E>
where
    E: From<ContainerError> + Send,
    F: FnMut(RecordId, &mut [u8]) -> Result<(), E>,
{
    let meter = &Meter::new(stored, progress);
    let compared = visit::<_, E, _>(stored, threads, || {
        let mut fill = new_fill();
        move |record, entry, buffer: &mut [u8]| {
            if checksum(job::compute(&mut fill, record, entry, buffer)?) != entry.crc32 {
                let what = "other weights than the source has now".into();
                return Err(ContainerError::Mismatch { folder: folder.to_owned(), what }.into());
            }
            meter.count(entry);
            Ok(())
        }
    });
    compared.map(drop)
}

/// Spares later runs the comparison that the records of `compared` have just passed.
fn note_stamp(folder: &Path, mut compared: Manifest, stamp: Stamp) -> Result<(), ContainerError> {
    if stamp == Stamp::Unknown {
        return Ok(());
    }
    let _lock = Lock::take(folder)?;
    // The comparison held no lock, so the container may have been spread or replaced since.
    if Manifest::load_finished(folder)? != compared {
        return Ok(());
    }
    compared.description.source_stamp = stamp;
    compared.store(folder)
}

/// Takes the folder and settles where the files go, or returns `None` if it holds a finished container.
fn begin(
    folder: &Path,
    job: &Job,
    wanted: &Manifest,
    drives: &[Drive],
) -> Result<Option<(Lock, Manifest)>, ContainerError> {
    let finished = || folder.join(MANIFEST).exists();
    // A finished container needs no lock, so it may lie on a read-only drive.
    if finished() && !folder.join(JOURNAL).exists() {
        return Ok(None);
    }
    if let Err(error) = folder::claim(folder)
        && !folder::is_container(folder)
    {
        return Err(error);
    }
    let lock = Lock::take(folder)?;
    if finished() {
        return tidy(folder, &Manifest::load(&folder.join(MANIFEST))?).map(|()| None);
    }
    let mut wanted = wanted.clone();
    if folder.join(SPARE).exists() {
        let begun = Manifest::load(&folder.join(SPARE))?;
        begun.require_same(&wanted, folder)?;
        begun.require_drives(folder)?;
        if !drives.is_empty() {
            drives::assign(&mut wanted, folder, drives)?;
            if wanted.data_paths(folder) != begun.data_paths(folder) {
                return Err(ContainerError::Mismatch {
                    folder: folder.to_owned(),
                    what: "other drives".into(),
                });
            }
        }
        take_drives(folder, &begun)?;
        return Ok(Some((lock, begun)));
    }
    if !drives.is_empty() {
        drives::assign(&mut wanted, folder, drives)?;
    }
    wanted.drives.iter().flatten().try_for_each(|drive| folder::claim(drive))?;
    // Before the folder is bound to this job, so that a smaller one can be tried in it.
    let needs = wanted.data_files.iter().map(|file| file.bytes).enumerate();
    drives::require_space(folder, &wanted, needs, job.small_files_bytes())?;
    wanted.store_as(&folder.join(SPARE))?;
    take_drives(folder, &wanted)?;
    Ok(Some((lock, wanted)))
}

/// The steps after the manifest. The journal goes last, and shows until then that they remain.
fn tidy(folder: &Path, manifest: &Manifest) -> Result<(), ContainerError> {
    manifest.store_as(&folder.join(SPARE))?;
    folder::remove_drafts(folder, manifest)?;
    folder::remove_if_present(&folder.join(JOURNAL))
}

pub(super) fn store_index(folder: &Path, index: &Index) -> Result<Seal, ContainerError> {
    let (path, contents) = (folder.join(INDEX), index.to_bytes());
    file::replace(&path, &contents).at(&path)?;
    Ok(Seal::of(&contents))
}

/// The data files, open for writing at their full length.
pub(super) struct DataFiles {
    paths: Vec<PathBuf>,
    pub files: Vec<DirectFile>,
}

impl DataFiles {
    pub(super) fn create(folder: &Path, manifest: &Manifest) -> Result<Self, ContainerError> {
        let paths = manifest.data_paths(folder);
        let files =
            paths.iter().zip(&manifest.data_files).map(|(path, file)| create_data_file(path, file.bytes));
        Ok(Self { files: files.collect::<Result<_, _>>()?, paths })
    }

    pub(super) fn write(&self, entry: Entry, padded: &[u8]) -> Result<(), ContainerError> {
        self.files[entry.file()].write_at(entry.offset_bytes(), padded).at(&self.paths[entry.file()])
    }

    pub(super) fn sync(&self) -> Result<(), ContainerError> {
        self.files.iter().zip(&self.paths).try_for_each(|(file, path)| file.sync().at(path))
    }
}

pub(super) fn create_data_file(path: &Path, bytes: u64) -> Result<DirectFile, ContainerError> {
    let file = DirectFile::create(path, true).at(path)?;
    file.set_len(bytes).at(path)?;
    Ok(file)
}

struct Journal {
    path: PathBuf,
    file: Mutex<File>,
    /// What earlier runs noted.
    earlier: Vec<u8>,
}

impl Journal {
    fn open(folder: &Path) -> Result<Self, ContainerError> {
        let path = folder.join(JOURNAL);
        let file = File::options().write(true).create(true).truncate(false).open(&path).at(&path)?;
        Ok(Self { file: Mutex::new(file), earlier: fs::read(&path).at(&path)?, path })
    }

    /// A record whose checksum happens to be zero is merely written again.
    fn noted(&self, record: RecordId) -> Option<u32> {
        let word = self.earlier.as_chunks().0.get(record.0 as usize)?;
        Some(u32::from_le_bytes(*word)).filter(|&crc32| crc32 != 0)
    }

    fn note(&self, record: RecordId, crc32: u32) -> Result<(), ContainerError> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(u64::from(record.0) * size_of::<u32>() as u64))
            .and_then(|_| file.write_all(&crc32.to_le_bytes()))
            .at(&self.path)
    }
}
