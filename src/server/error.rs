//! Errors in OpenAI's shape.

use std::fmt::Display;

use hyper::StatusCode;
use serde_json::{Value, json};

use crate::{Error, text};

/// Messages may quote a request, whose strings can be megabytes long.
const LONGEST_MESSAGE: usize = 1000;

/// Why a request got no reply, or only part of one.
#[derive(Clone, Debug)]
pub(super) struct ApiError {
    pub status: StatusCode,
    code: &'static str,
    message: String,
    /// The field at fault.
    param: Option<String>,
}

fn shortened(text: impl Display) -> String {
    let text = text.to_string();
    text[..text.floor_char_boundary(LONGEST_MESSAGE)].into()
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code, message: shortened(message), param: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub fn in_field(field: &str, problem: impl Display) -> Self {
        Self { param: Some(shortened(field)), ..Self::invalid(format_args!("{field}: {problem}")) }
    }

    pub fn too_large(message: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    pub fn stopping() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", "the server is stopping")
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        use wastenot_core::Error::{ContextFull, TooManyPatches, UnknownToken};
        match error {
            Error::Engine(ContextFull { .. }) => {
                Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", error)
            }
            Error::Invalid(_)
            | Error::Image(_)
            | Error::Engine(TooManyPatches { .. } | UnknownToken { .. })
            | Error::Text(
                text::Error::Request(_) | text::Error::NoChatFormat | text::Error::MissingControl(_),
            ) => Self::invalid(error),
            _ => Self::internal(error),
        }
    }
}
