//! Weight codecs and SIMD kernels, without std or alloc.
