//! Tells the C test its target, and whether a program built for that can run here.

use std::env;

fn main() {
    let [target, host] = ["TARGET", "HOST"].map(|name| env::var(name).expect("cargo sets it"));
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-env=TARGET={target}");
    println!("cargo::rustc-check-cfg=cfg(native)");
    if target == host {
        println!("cargo::rustc-cfg=native");
    }
}
