//! Errors and panics, as a code and a message.

use std::ffi::c_char;
use std::panic::{self, AssertUnwindSafe};

use wastenot::{Error, StateError, wastenot_core};

/// How a call went.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum WastenotStatus {
    /// It succeeded.
    Ok = 0,
    /// An argument, an option or a conversation is not acceptable.
    Invalid = 1,
    /// The model's files are missing, damaged or of a kind that this build cannot run.
    Model = 2,
    /// The budget, or the memory that is free, is below the model's floor.
    Memory = 3,
    /// The input is longer than the context.
    ContextFull = 4,
    /// An image cannot be used.
    Image = 5,
    /// A state file is damaged, or of another model.
    State = 6,
    /// The system refused memory or threads, or a file could not be read or written.
    System = 7,
    /// An array does not fit in the room given for it.
    TooSmall = 8,
    /// Another call is using the model.
    Busy = 9,
    /// A bug in the library. If it came while a model was computing, that model can only be closed.
    Internal = 10,
}

/// Why a call failed.
#[repr(C)]
pub struct WastenotError {
    /// What the call returned.
    status: WastenotStatus,
    /// The cause in words, cut short if need be. It ends with a NUL.
    message: [c_char; 1020],
}

pub struct Failure {
    status: WastenotStatus,
    message: String,
}

impl Failure {
    pub fn new(status: WastenotStatus, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(WastenotStatus::Invalid, message)
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        use wastenot::text::Error as Text;
        use wastenot_core::Error as Engine;
        let error = error.into();
        let status = match &error {
            Error::Open(_)
            | Error::Read(_)
            | Error::Engine(Engine::NotFinite)
            | Error::Text(Text::Read { .. } | Text::File { .. }) => WastenotStatus::Model,
            Error::BelowFloor { .. } => WastenotStatus::Memory,
            Error::Engine(Engine::ContextFull { .. }) => WastenotStatus::ContextFull,
            Error::Image(_) | Error::Engine(Engine::TooManyPatches { .. }) => WastenotStatus::Image,
            Error::System(_) | Error::State { problem: StateError::Io(_), .. } => WastenotStatus::System,
            Error::State { .. } => WastenotStatus::State,
            _ => WastenotStatus::Invalid,
        };
        Self::new(status, error)
    }
}

/// Runs the body of a function, and lets no panic out.
///
/// # Safety
/// `error` is null, or can be written.
pub unsafe fn guard(error: *mut WastenotError, body: impl FnOnce() -> Result<(), Failure>) -> WastenotStatus {
    let outcome = panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
        Err(Failure::new(WastenotStatus::Internal, text.unwrap_or("a panic")))
    });
    let Err(Failure { status, message }) = outcome else { return WastenotStatus::Ok };
    if !error.is_null() {
        // SAFETY: the caller's promise.
        unsafe { error.write(WastenotError { status, message: terminated(&message) }) };
    }
    status
}

/// As many whole characters as fit before a NUL.
pub fn terminated<const N: usize>(text: &str) -> [c_char; N] {
    let kept = &text.as_bytes()[..text.floor_char_boundary(N - 1)];
    std::array::from_fn(|index| kept.get(index).map_or(0, |&byte| byte as c_char))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_whole_characters() {
        let mut error = WastenotError { status: WastenotStatus::Ok, message: [1; _] };
        // SAFETY: `error` is ours.
        let status = unsafe { guard(&raw mut error, || panic!("{}", "é".repeat(600))) };
        assert!(matches!((status, error.status), (WastenotStatus::Internal, WastenotStatus::Internal)));
        assert_eq!(error.message.map(|byte| byte as u8), ("é".repeat(509) + "\0\0").as_bytes());
    }
}
