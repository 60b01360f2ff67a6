//! The portable part of a host: it needs some memory, and a way to read part of a file.
#![no_std]

mod model;

use heapless::{Deque, format};
use model::{LAYOUT, RECORD_BYTES};
use wastenot_core::host::{Finished, Host, Read, ReadError, SingleThread, Storage};
use wastenot_core::{Counters, Engine, Error, Logits, Options, Plan, Run};
use wastenot_simd::Isa;

/// A container pads its records to this many bytes, and counts offsets in them.
const UNIT: u32 = 16 << 10;

/// Fills a buffer from the named file of the container, starting at an offset.
pub type ReadAt<'a> = &'a mut dyn FnMut(&str, u64, &mut [u8]) -> Result<(), ReadError>;

struct Blocking<'a, 'm> {
    read_at: ReadAt<'a>,
    /// No record is asked for twice at once, so this cannot fill.
    queue: Deque<Read<'m>, { RECORD_BYTES.len() }>,
}

impl<'m> Storage<'m> for Blocking<'_, 'm> {
    fn submit(&mut self, read: Read<'m>) {
        self.queue.push_back(read).expect("there is a place for each record");
    }

    fn wait(&mut self) -> Finished<'m> {
        let read = self.queue.pop_front().expect("a read is outstanding");
        let outcome = fetch(self.read_at, read.record.0, read.buffer);
        (read, outcome)
    }
}

fn fetch(read_at: ReadAt, record: u32, buffer: &mut [u8]) -> Result<(), ReadError> {
    let mut entry = [[0; 4]; 4];
    read_at("wastenot.index", 16 * u64::from(record), entry.as_flattened_mut())?;
    let [file, offset_units, bytes, crc32] = entry.map(u32::from_le_bytes);
    if bytes != RECORD_BYTES[record as usize] {
        return Err(ReadError::Corrupt);
    }
    let name = format!(32; "wastenot.{file:02}.records").expect("any u32 fits");
    let (payload, mut checksum) = (&mut buffer[..bytes as usize], crc32fast::Hasher::new());
    read_at(&name, u64::from(offset_units) * u64::from(UNIT), payload)?;
    checksum.update(payload);
    (bytes..bytes.next_multiple_of(UNIT)).for_each(|_| checksum.update(&[0]));
    if checksum.finalize() == crc32 { Ok(()) } else { Err(ReadError::Corrupt) }
}

/// Continues `prompt` with `count` greedy tokens. `emit` gets each one, and the logits that chose it.
pub fn generate(
    memory: &'static mut [u8],
    read_at: ReadAt,
    prompt: &[u32],
    count: usize,
    emit: &mut dyn FnMut(u32, &[f32]),
) -> Result<Counters, Error> {
    // Guessing pays only where reads overlap with computing.
    let options = Options { guesses: 0, ..Options::new(prompt.len() + count) };
    let padding = memory.as_ptr().align_offset(options.read_align);
    let memory = memory.get_mut(padding..).unwrap_or_default();
    let plan = Plan::within(LAYOUT, options, memory.len() as u64)?;
    let mut engine = Engine::new(&plan, memory, Isa::SCALAR)?;
    let (mut storage, mut last) = (Blocking { read_at, queue: Deque::new() }, None);
    for _ in 0..count {
        let (host, fed) = (Host { storage: &mut storage, workers: &SingleThread }, last);
        let run = Run::text(0, if fed.is_some() { fed.as_slice() } else { prompt }, Logits::Last);
        engine.feed(host, run, &mut |_, logits: &[f32]| {
            last = (0..).zip(logits).max_by(|a, b| a.1.total_cmp(b.1)).map(|(token, _)| token);
            last.inspect(|&token| emit(token, logits));
        })?;
    }
    Ok(engine.counters())
}
