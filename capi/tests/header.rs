//! The checked-in header is the one that the source gives.

use std::path::Path;
use std::{env, fs};

#[test]
fn the_header_is_up_to_date() {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(package.join("cbindgen.toml")).unwrap();
    let bindings =
        cbindgen::Builder::new().with_config(config).with_src(package.join("src/lib.rs")).generate();
    let (path, mut header) = (package.join("include/wastenot.h"), Vec::new());
    bindings.unwrap().write(&mut header);
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&path, &header).unwrap();
    }
    let (stored, header) = (fs::read_to_string(path).unwrap(), String::from_utf8(header).unwrap());
    assert!(stored.lines().eq(header.lines()), "run `UPDATE_HEADER=1 cargo test -p wastenot-c`");
}
