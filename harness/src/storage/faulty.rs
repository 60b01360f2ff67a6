//! A seeded disk that is slow, out of order and unreliable.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};

use fastrand::Rng;
use wastenot_core::host::{Finished, Read, ReadError, RecordId, Storage, Urgency};
use wastenot_io::RECORD_ALIGN;
use wastenot_io::container::{Container, Damage};

/// How many reads met each fate.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Injected {
    pub delayed: u64,
    pub reordered: u64,
    pub withdrawn: u64,
    pub failed: u64,
    pub shortened: u64,
    pub corrupted: u64,
}

/// Holds reads back, and passes them to the inner storage one at a time in random order.
///
/// To shorten or corrupt a read, it damages the container's own file for that long. So it is the product's
/// checksum that has to notice, and nothing else may use the container meanwhile.
pub struct Faulty<'m, S> {
    inner: S,
    container: &'m Container,
    rng: Rng,
    /// Each with whether it has been withdrawn.
    held: Vec<(Read<'m>, bool)>,
    /// The share of reads that fail, are shortened or are corrupted.
    pub fault_rate: f64,
    /// The records that those reads were for, each with the error that is due.
    pub struck: Vec<(RecordId, ReadError)>,
    /// The totals so far.
    pub injected: Injected,
}

impl<'m, S: Storage<'m>> Faulty<'m, S> {
    /// `inner` reads from `container`. No read goes wrong until [`Self::fault_rate`] is set.
    pub fn new(inner: S, container: &'m Container, seed: u64) -> Self {
        let (rng, injected) = (Rng::with_seed(seed), Injected::default());
        Self { inner, container, rng, held: Vec::new(), fault_rate: 0.0, struck: Vec::new(), injected }
    }

    fn pass_on(&mut self, read: Read<'m>) -> Finished<'m> {
        self.inner.submit(read);
        self.inner.wait()
    }

    fn strike(&mut self, read: Read<'m>) -> Finished<'m> {
        let (count, due) = match self.rng.u8(..3) {
            0 => (&mut self.injected.failed, ReadError::Failed(5)),
            1 => (&mut self.injected.shortened, ReadError::Truncated),
            _ => (&mut self.injected.corrupted, ReadError::Corrupt),
        };
        *count += 1;
        self.struck.push((read.record, due));
        if let ReadError::Failed(_) = due {
            return (read, Err(due));
        }

        // The index is private, so the record is found by its contents.
        let (read, _) = self.pass_on(read);
        let Damage::Record { path, .. } = self.container.damage(read.record, due) else { unreachable!() };
        let (whole, len) =
            (fs::read(&path).unwrap(), self.container.record_bytes().nth(read.record.0 as usize));
        let record = &read.buffer[..len.unwrap()];
        let start = (0..whole.len()).step_by(RECORD_ALIGN).find(|&at| whole[at..].starts_with(record));
        let at = start.unwrap() + self.rng.u32(..record.len() as u32) as usize;

        let file = File::options().write(true).open(&path).unwrap();
        let write = |bytes: &[u8]| (&file).seek(SeekFrom::Start(at as u64)).and((&file).write_all(bytes));
        match due {
            ReadError::Truncated => file.set_len(at as u64).unwrap(),
            _ => write(&[whole[at] ^ 1 << self.rng.u8(..8)]).unwrap(),
        }
        let finished = self.pass_on(read);
        write(&whole[at..]).unwrap();
        finished
    }
}

impl<'m, S: Storage<'m>> Storage<'m> for Faulty<'m, S> {
    fn submit(&mut self, read: Read<'m>) {
        self.held.push((read, false));
    }

    fn wait(&mut self) -> Finished<'m> {
        let index = self.rng.u32(..self.held.len() as u32) as usize;
        self.injected.reordered += u64::from(index > 0);
        match self.held.remove(index) {
            (read, true) => {
                self.injected.withdrawn += 1;
                (read, Err(ReadError::Withdrawn))
            }
            (read, false) if self.rng.f64() < self.fault_rate => self.strike(read),
            (read, false) => self.pass_on(read),
        }
    }

    fn poll(&mut self) -> Option<Finished<'m>> {
        let delay = !self.held.is_empty() && self.rng.u8(..3) > 0;
        self.injected.delayed += u64::from(delay);
        (!delay && !self.held.is_empty()).then(|| self.wait())
    }

    /// Half of the guesses count as started, and so go on.
    fn withdraw_guesses(&mut self) {
        for (read, withdrawn) in &mut self.held {
            *withdrawn |= read.urgency == Urgency::Guess && self.rng.bool();
        }
    }
}
