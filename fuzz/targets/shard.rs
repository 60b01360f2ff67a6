//! The header of a safetensors shard, in front of the tiny Granite's weights.
#![no_main]

use std::io;
use std::sync::LazyLock;

use wastenot_fuzz::{read_fixture, seed};
use wastenot_io::convert::{Conversion, Settings};
use wastenot_io::source::Source;

static CONFIG: LazyLock<Vec<u8>> = LazyLock::new(|| read_fixture("granite-tiny/config.json"));
static SHARD: LazyLock<Vec<u8>> = LazyLock::new(|| read_fixture("granite-tiny/model.safetensors"));

fn header_and_weights() -> (&'static [u8], &'static [u8]) {
    let (length, rest) = SHARD.split_first_chunk().unwrap();
    rest.split_at(u64::from_le_bytes(*length) as usize)
}

struct Checkpoint(Vec<u8>);

impl Checkpoint {
    fn file(&self, name: &str) -> Option<&[u8]> {
        match name {
            "config.json" => Some(&CONFIG),
            "model.safetensors" => Some(&self.0),
            _ => None,
        }
    }
}

impl Source for Checkpoint {
    fn location(&self) -> String {
        "memory".into()
    }

    fn len(&self, name: &str) -> io::Result<Option<u64>> {
        Ok(self.file(name).map(|file| file.len() as u64))
    }

    /// A read past the end panics: the header's checks should have refused it.
    fn read_at(&self, name: &str, offset_bytes: u64, buffer: &mut [u8]) -> io::Result<()> {
        buffer.copy_from_slice(&self.file(name).unwrap()[offset_bytes as usize..][..buffer.len()]);
        Ok(())
    }
}

libfuzzer_sys::fuzz_target!(init: seed("shard", [header_and_weights().0]), |input: &[u8]| {
    // An input that does not look like a header is the whole file.
    let shard = match input {
        [b'{', ..] => [&(input.len() as u64).to_le_bytes(), input, header_and_weights().1].concat(),
        _ => input.to_vec(),
    };
    _ = Conversion::prepare(&Checkpoint(shard), &Settings::native(), &[]);
});
