//! What can go wrong between opening a model and its last token.

use std::io;
use std::path::PathBuf;

use wastenot_io::convert::ConvertError;

use crate::image::ImageError;
use crate::{StateError, text};

/// Why a model could not be opened or run. Each message names its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model's files are missing, damaged or of a kind that this build cannot run.
    #[error(transparent)]
    Open(#[from] ConvertError),
    /// Weights could not be read, or failed their checksum.
    #[error("{0}")]
    Read(String),
    /// The budget, or the memory that is free, is below the model's floor.
    #[error(
        "the model needs at least {:.3} GiB ({floor_bytes} bytes) at a context of {context}, and {} {:.3} GiB ({budget_bytes} bytes)",
        gibibytes(*.floor_bytes),
        if *.automatic { "the available memory is" } else { "the budget is" },
        gibibytes(*.budget_bytes)
    )]
    BelowFloor {
        /// The least that would do.
        floor_bytes: u64,
        /// What there is.
        budget_bytes: u64,
        /// The context that was asked for.
        context: usize,
        /// Whether the budget came from the machine.
        automatic: bool,
    },
    /// An option or an argument is out of range.
    #[error("{0}")]
    Invalid(String),
    /// The engine refused the input, or was cancelled.
    #[error(transparent)]
    Engine(wastenot_core::Error),
    /// The tokenizer or the chat format is missing, or the conversation does not suit the model.
    #[error(transparent)]
    Text(#[from] text::Error),
    /// An image cannot be used.
    #[error(transparent)]
    Image(#[from] ImageError),
    /// A state file could not be written, or was refused.
    #[error("{}: {problem}", .path.display())]
    State {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        problem: StateError,
    },
    /// The system refused memory or threads, or a file could not be read or written.
    #[error(transparent)]
    System(#[from] io::Error),
}

fn gibibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}
