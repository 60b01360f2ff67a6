//! Storages that compose, and an engine that runs on any of them.

mod checked;
mod faulty;

use std::collections::VecDeque;

use wastenot_core::host::{Finished, Host, Read, SingleThread, Storage};
use wastenot_core::{Engine, Error, Logits, Observer, Plan, Run};
use wastenot_io::isa;
use wastenot_io::pages::Pages;
use wastenot_io::readers::Records;

pub use checked::{Checked, Ledger};
pub use faulty::{Faulty, Injected};

/// The smallest storage: it reads in `submit`.
pub struct Blocking<'m> {
    records: &'m dyn Records,
    finished: VecDeque<Finished<'m>>,
}

impl<'m> Blocking<'m> {
    /// Reads from `records`.
    pub fn new(records: &'m dyn Records) -> Self {
        Self { records, finished: VecDeque::new() }
    }
}

impl<'m> Storage<'m> for Blocking<'m> {
    fn submit(&mut self, read: Read<'m>) {
        let outcome = self.records.read(read.record, read.buffer);
        self.finished.push_back((read, outcome));
    }

    fn wait(&mut self) -> Finished<'m> {
        self.finished.pop_front().expect("a read is outstanding")
    }
}

/// An engine on one thread, with its storage and its memory.
#[allow(missing_docs)]
pub struct Rig<'m, S> {
    // Fields drop in order, so the memory goes last.
    pub engine: Engine<'m>,
    pub storage: S,
    _memory: Pages,
}

impl<S> Rig<'_, S> {
    /// Carves `plan` out of zeroed memory.
    pub fn new(plan: &Plan, storage: S) -> Self {
        Self::over(plan, Pages::new(plan.usage().total as usize).unwrap(), storage).unwrap()
    }

    /// Carves `plan` out of `memory`.
    #[allow(unsafe_code)]
    pub fn over(plan: &Plan, mut memory: Pages, storage: S) -> Result<Self, Error> {
        // SAFETY: the mapping does not move with `Pages`, and is not used through it again. It outlives the
        // engine and the storage, which no test takes out of their rig.
        let bytes = unsafe { &mut *std::ptr::from_mut::<[u8]>(&mut memory) };
        Ok(Self { engine: Engine::new(plan, bytes, isa::fastest())?, storage, _memory: memory })
    }
}

impl<'m, S: Storage<'m>> Rig<'m, S> {
    /// Adds `tokens` to sequence 0, with logits at every position.
    pub fn feed(&mut self, tokens: &[u32], observer: &mut dyn Observer) -> Result<(), Error> {
        let host = Host { storage: &mut self.storage, workers: &SingleThread };
        self.engine.feed(host, Run::text(0, tokens, Logits::All), observer)
    }
}
