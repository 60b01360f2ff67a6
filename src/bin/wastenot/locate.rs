//! From what a user types as MODEL to a folder.

use std::path::PathBuf;

use anyhow::Result;

/// The folder of a model that is ready to run.
pub fn locate(model: &str) -> Result<PathBuf> {
    Ok(model.into())
}
