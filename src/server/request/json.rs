//! A body as JSON, within limits that bound the memory of its tree.

use serde::de::{Deserialize, Deserializer};
use serde_json::Value;

use crate::server::error::ApiError;
use crate::server::limits::MAX_NESTING;

/// The object in `body`.
pub(super) fn parse(body: Vec<u8>, most_values: usize) -> Result<Value, ApiError> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&body);
    if is_malformed {
        return Err(ApiError::invalid("the body is not UTF-8"));
    }
    check_shape(&text, most_values)?;
    match serde_json::from_str(&text) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(ApiError::invalid("the body is not a JSON object")),
        Err(error) => Err(ApiError::invalid(format_args!("the body is not JSON: {error}"))),
    }
}

/// Two bytes of text can take hundreds as a tree, so values are counted before any is built.
fn check_shape(text: &str, most_values: usize) -> Result<(), ApiError> {
    let (mut values, mut depth, mut is_in_string) = (0, 0usize, false);
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        match (byte, is_in_string) {
            (b'"', _) => is_in_string = !is_in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'[' | b'{', false) if depth == MAX_NESTING => {
                return Err(ApiError::invalid(format_args!(
                    "the body is nested more than {MAX_NESTING} deep"
                )));
            }
            (b'[' | b'{', false) => (values, depth) = (values + 1, depth + 1),
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            (b',', false) => values += 1,
            _ => {}
        }
    }
    if values > most_values {
        return Err(ApiError::too_large(format_args!(
            "the body has {values} JSON values, and the limit is {most_values}"
        )));
    }
    Ok(())
}

/// Reads a type from a tree. An error names its field.
pub(super) fn typed<'de, T: Deserialize<'de>>(tree: impl Deserializer<'de>) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(tree).map_err(|error| match error.path().iter().len() {
        0 => ApiError::invalid(error.inner()),
        _ => ApiError::in_field(&error.path().to_string(), error.inner()),
    })
}
