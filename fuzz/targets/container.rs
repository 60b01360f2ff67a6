//! A manifest, a zero byte and an index. Their checksums are put right, so that the parsers behind them run.
#![no_main]

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use serde_json::{Value, json};
use wastenot_core::host::RecordId;
use wastenot_fuzz::{fixture, own, seed};
use wastenot_io::checkpoint::Folder;
use wastenot_io::container::{Container, describe};
use wastenot_io::convert::{Settings, StoredModel, convert};
use wastenot_io::pages::Pages;
use wastenot_io::readers::Records;
use wastenot_io::{RECORD_ALIGN, isa};

const MANIFEST: &str = "wastenot.json";
const INDEX: &str = "wastenot.index";

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| own("target/container"));

fn start() {
    _ = fs::remove_dir_all(&*FOLDER);
    let checkpoint = Folder::open(&fixture("granite-tiny")).unwrap();
    convert(&checkpoint, &FOLDER, &Settings::native(), &[], 1, isa::fastest(), &|_| {}).unwrap();
    let [manifest, index] = [MANIFEST, INDEX].map(|name| fs::read(FOLDER.join(name)).unwrap());
    let manifest = serde_json::from_slice::<Value>(&manifest).unwrap()["container"].to_string().into_bytes();
    assert!(open(&manifest, &index).is_some(), "the seed does not get past the checksums");
    seed("container", [[manifest, index].join(&0)]);
}

fn open(manifest: &[u8], index: &[u8]) -> Option<()> {
    let mut manifest = Value::Object(serde_json::from_slice(manifest).ok()?);
    manifest["index"] = json!({ "bytes": index.len(), "crc32": crc32fast::hash(index) });
    // Every drive is the container's own folder, so that no input reaches another.
    manifest["drives"].as_array_mut()?.fill(Value::Null);
    let crc32 = crc32fast::hash(format!("1{manifest}").as_bytes());
    let text = format!("{{\"version\": 1, \"crc32\": {crc32}, \"container\": {manifest}}}\n");
    for (name, contents) in [(MANIFEST, text.as_bytes()), (INDEX, index)] {
        // Some filesystems flush a file that is overwritten.
        fs::remove_file(FOLDER.join(name)).unwrap();
        fs::write(FOLDER.join(name), contents).unwrap();
    }

    _ = describe(&FOLDER);
    let container = Container::open(&FOLDER, false).ok()?;
    StoredModel::of(&container).ok()?;
    for (record, bytes) in (0..).map(RecordId).zip(container.record_bytes()) {
        assert!(container.drive_of(record) < container.drives());
        if let Err(cause) =
            container.read(record, &mut Pages::new(bytes.next_multiple_of(RECORD_ALIGN)).unwrap())
        {
            assert!(!container.damage(record, cause).to_string().is_empty());
        }
    }
    Some(())
}

libfuzzer_sys::fuzz_target!(init: start(), |input: &[u8]| {
    if let Some(at) = input.iter().position(|&byte| byte == 0) {
        open(&input[..at], &input[at + 1..]);
    }
});
