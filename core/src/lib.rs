//! Memory plan, slot cache and forward pass, without std or alloc.
#![no_std]

pub mod host;
