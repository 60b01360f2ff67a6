//! Memory plan, slot cache and forward pass, without std or alloc.
