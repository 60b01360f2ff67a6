//! What can go wrong in the engine.

use core::fmt;

use crate::host::{ReadError, RecordId};
use crate::layout::RecordKind;

/// Why a plan, a load or a pass was refused or failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Error {
    /// The budget, or the memory given to the engine, is less than it needs.
    TooLittleMemory { needed_bytes: u64, given_bytes: u64 },
    /// The memory given to the engine does not start at a multiple of `align`.
    Misaligned { align: usize },
    /// A record could not be had.
    Read { record: RecordId, kind: RecordKind, cause: ReadError },
    /// The sequence would grow past the planned context. Nothing has changed.
    ContextFull { tokens: usize, context: usize },
    /// A token id is outside the vocabulary. Nothing has changed.
    UnknownToken { token: u32, vocabulary: usize },
    /// The model has no vision tower, or the plan has no room for this many patches.
    TooManyPatches { patches: usize, most: usize },
    /// The weights or the input gave a logit that is infinite or NaN.
    NotFinite,
    /// The observer asked to stop.
    Cancelled,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::TooLittleMemory { needed_bytes, given_bytes } => {
                write!(f, "the model needs {needed_bytes} bytes of memory, and has {given_bytes}")
            }
            Self::Misaligned { align } => write!(f, "the engine's memory is not aligned to {align} bytes"),
            Self::Read { record, kind, cause } => write!(f, "record {} ({kind}): {cause}", record.0),
            Self::ContextFull { tokens, context } => {
                write!(f, "{tokens} tokens do not fit in a context of {context}")
            }
            Self::UnknownToken { token, vocabulary } => {
                write!(f, "token {token} is outside the vocabulary of {vocabulary}")
            }
            Self::TooManyPatches { most: 0, .. } => {
                f.write_str("the model was opened without a vision tower")
            }
            Self::TooManyPatches { patches, most } => {
                write!(f, "the image has {patches} patches, and memory was planned for {most}")
            }
            Self::NotFinite => f.write_str("the model gave a logit that is not a finite number"),
            Self::Cancelled => f.write_str("cancelled"),
        }
    }
}

impl core::error::Error for Error {}
