//! The platform's part of a host, on `std`. Its argument is the container's folder.

use std::io::{Read, Seek, SeekFrom};
use std::{env, fs::File, path::PathBuf};

use wastenot_core::host::ReadError;
use wastenot_example_host::generate;

fn main() -> Result<(), String> {
    let folder = PathBuf::from(env::args_os().nth(1).ok_or("name a container's folder")?);
    let mut read_at = |name: &str, offset, buffer: &mut [u8]| {
        File::open(folder.join(name))
            .and_then(|mut file| file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(buffer)))
            .map_err(|error| error.raw_os_error().map_or(ReadError::Truncated, ReadError::Failed))
    };
    let memory = vec![0; 2 << 20].leak();
    let outcome = generate(memory, &mut read_at, &[1, 2, 3], 8, &mut |id, _| println!("{id}"));
    outcome.map(drop).map_err(|error| error.to_string())
}
