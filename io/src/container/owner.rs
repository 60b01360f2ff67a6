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

/// The folder of the container that `drive` belongs to, if that is not the one in `folder`.
pub(super) fn other_owner(drive: &Path, folder: &Path, manifest: &Manifest) -> Option<PathBuf> {
    let (owner, ours) = (Owner::of(drive)?, &manifest.description);
    let is_same_model = owner.source_identity == ours.source_identity && owner.settings == ours.settings;
    let is_elsewhere = fs::canonicalize(folder).is_ok_and(|folder| folder != owner.folder);
    (!is_same_model || is_elsewhere && owner.still_lists(drive)).then_some(owner.folder)
}

/// Marks the drives of `manifest` as this container's, unless one is another's.
pub(super) fn take_drives(folder: &Path, manifest: &Manifest) -> Result<(), ContainerError> {
    let drives = || manifest.drives.iter().flatten().filter(|drive| drive.is_dir());
    if let Some((drive, owner)) =
        drives().find_map(|drive| Some((drive, other_owner(drive, folder, manifest)?)))
    {
        let (drive, owner) = (drive.display(), owner.display());
        return Err(ContainerError::Invalid(format!(
            "the files in {drive} belong to the container in {owner}"
        )));
    }
    let owner = Owner {
        folder: fs::canonicalize(folder).at(folder)?,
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
