//! Memory plan, slot cache and forward pass, without std or alloc.
#![no_std]
#![allow(dead_code)]

pub mod config;
pub mod host;
pub mod layout;
