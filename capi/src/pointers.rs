//! The caller's pointers, made into references.
//!
//! # Safety
//! Each function needs the header's contract: a pointer is null, or valid for its stated length for as long
//! as the result is used.

use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use crate::error::{Failure, WastenotStatus};

pub fn needed<T>(value: Option<T>, name: &str) -> Result<T, Failure> {
    value.ok_or_else(|| Failure::invalid(format!("{name} is NULL")))
}

pub unsafe fn array<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T], Failure> {
    if len == 0 {
        return Ok(&[]);
    } else if len > isize::MAX as usize / size_of::<T>() {
        return Err(Failure::invalid(format!("the length of {name} is impossible")));
    }
    // SAFETY: the contract.
    needed((!start.is_null()).then(|| unsafe { slice::from_raw_parts(start, len) }), name)
}

pub unsafe fn counted_text<'a>(start: *const c_char, len: usize, name: &str) -> Result<&'a str, Failure> {
    // SAFETY: the contract.
    utf8(unsafe { array(start.cast(), len, name) }?, name)
}

pub unsafe fn string<'a>(start: *const c_char, name: &str) -> Result<&'a str, Failure> {
    // SAFETY: the contract, by which a string without a length ends with a NUL.
    utf8(needed((!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }), name)?.to_bytes(), name)
}

fn utf8<'a>(bytes: &'a [u8], name: &str) -> Result<&'a str, Failure> {
    str::from_utf8(bytes).map_err(|error| Failure::invalid(format!("{name}: {error}")))
}

/// Writes to memory that need not be initialised.
pub unsafe fn put<T>(
    out: *mut T,
    name: &str,
    make: impl FnOnce() -> Result<T, Failure>,
) -> Result<(), Failure> {
    let out = needed(ptr::NonNull::new(out), name)?;
    let value = make()?;
    // SAFETY: the contract.
    unsafe { out.write(value) };
    Ok(())
}

/// Hands the caller an object to own, or null after a failure.
pub unsafe fn put_new<T>(
    out: *mut *mut T,
    name: &str,
    make: impl FnOnce() -> Result<T, Failure>,
) -> Result<(), Failure> {
    // SAFETY: the contract.
    unsafe {
        put(out, name, || Ok(ptr::null_mut()))?;
        put(out, name, || Ok(Box::into_raw(Box::new(make()?))))
    }
}

pub unsafe fn put_array<T: Copy>(
    items: &[T],
    out: *mut T,
    capacity: usize,
    count: *mut usize,
) -> Result<(), Failure> {
    // SAFETY: the contract.
    unsafe { put(count, "count", || Ok(items.len())) }?;
    check_room(items.len(), out, capacity)?;
    if !items.is_empty() {
        // SAFETY: `out` has room by the contract and the check, and `items` is ours, so they do not overlap.
        unsafe { out.copy_from_nonoverlapping(items.as_ptr(), items.len()) };
    }
    Ok(())
}

pub fn check_room<T>(len: usize, out: *mut T, capacity: usize) -> Result<(), Failure> {
    let room = if out.is_null() { 0 } else { capacity };
    if len > room {
        return Err(Failure::new(WastenotStatus::TooSmall, format!("{len} items do not fit in {room}")));
    }
    Ok(())
}
