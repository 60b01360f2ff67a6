//! Says whose data files a folder on another drive holds.
//!
//! A manifest names its drives by absolute path, so a copy of it names the original's files, and an old one may
//! name a folder that another model has since taken. Neither may change or delete what lies there.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::error::{At, ContainerError};
use super::folder::{self, MANIFEST, OWNER, SPARE};
use super::manifest::Manifest;
use crate::file;

#[derive(Serialize, Deserialize)]
struct Owner {
    folder: PathBuf,
    inode: Option<u64>,
    source_identity: String,
    settings: Value,
}

impl Owner {
    fn of(drive: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(drive.join(OWNER)).ok()?).ok()
    }

    /// False once the container has been moved or deleted.
    fn still_lists(&self, drive: &Path) -> bool {
        let manifest = [MANIFEST, SPARE].iter().find_map(|name| Manifest::load(&self.folder.join(name)).ok());
        manifest.is_some_and(|manifest| manifest.drives.iter().flatten().any(|listed| listed == drive))
    }
}

/// It stays when a folder is renamed, and differs in a copy.
#[cfg(unix)]
fn inode(folder: &Path) -> Option<u64> {
    fs::metadata(folder).ok().map(|metadata| std::os::unix::fs::MetadataExt::ino(&metadata))
}

#[cfg(not(unix))]
fn inode(_folder: &Path) -> Option<u64> {
    None
}

/// The folder of the container that `drive` belongs to, if that is not the one in `folder`.
///
/// Fails if `folder` could as well be the owner, moved, as a copy of an owner that has been moved or unplugged.
fn other_owner(drive: &Path, folder: &Path, manifest: &Manifest) -> Result<Option<PathBuf>, ContainerError> {
    let own = fs::canonicalize(folder).at(folder)?;
    if folder::is_container(drive) && fs::canonicalize(drive).at(drive)? != own {
        return Ok(Some(drive.to_owned()));
    }
    let (Some(owner), ours) = (Owner::of(drive), &manifest.description) else { return Ok(None) };
    let is_same_model = owner.source_identity == ours.source_identity && owner.settings == ours.settings;
    if !is_same_model || owner.folder != own && owner.still_lists(drive) {
        Ok(Some(owner.folder))
    } else if owner.folder == own || owner.inode.is_some_and(|marked| Some(marked) == inode(folder)) {
        Ok(None)
    } else {
        Err(ContainerError::OwnerGone { mark: drive.join(OWNER), owner: owner.folder })
    }
}

/// The folders that `manifest` lists, less those that are another container's.
pub(super) fn own_drives(folder: &Path, manifest: &Manifest) -> Result<Vec<PathBuf>, ContainerError> {
    let mut drives = Vec::new();
    for drive in manifest.drive_folders(folder) {
        if drive == folder || other_owner(&drive, folder, manifest)?.is_none() {
            drives.push(drive);
        }
    }
    Ok(drives)
}

/// Marks the drives of `manifest` as this container's, unless one is another's.
pub(super) fn take_drives(folder: &Path, manifest: &Manifest) -> Result<(), ContainerError> {
    let drives = || manifest.drives.iter().flatten().filter(|drive| drive.is_dir());
    for drive in drives() {
        if let Some(owner) = other_owner(drive, folder, manifest)? {
            return Err(ContainerError::NotOwner { drive: drive.clone(), owner });
        }
    }
    let owner = Owner {
        folder: fs::canonicalize(folder).at(folder)?,
        inode: inode(folder),
        source_identity: manifest.description.source_identity.clone(),
        settings: manifest.description.settings.clone(),
    };
    let text = serde_json::to_vec(&owner).map_err(std::io::Error::from).at(folder)?;
    for drive in drives() {
        folder::remove_drafts_of(drive, OWNER)?;
        file::replace(drive.join(OWNER), &text).at(drive)?;
    }
    Ok(())
}
