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

/// Zeroed memory of the planned size.
pub fn memory_for(plan: &Plan) -> Pages {
    Pages::new(plan.usage().total as usize).unwrap()
}

/// An engine on one thread, with its storage.
#[allow(missing_docs)]
pub struct Rig<'m, S> {
    pub engine: Engine<'m>,
    pub storage: S,
}

impl<'m, S: Storage<'m>> Rig<'m, S> {
    /// Carves `plan` out of `memory`.
    pub fn new(plan: &Plan, memory: &'m mut [u8], storage: S) -> Self {
        Self { engine: Engine::new(plan, memory, isa::fastest()).unwrap(), storage }
    }

    /// Adds `tokens` to sequence 0, with logits at every position.
    pub fn feed(&mut self, tokens: &[u32], observer: &mut dyn Observer) -> Result<(), Error> {
        let host = Host { storage: &mut self.storage, workers: &SingleThread };
        self.engine.feed(host, Run::text(0, tokens, Logits::All), observer)
    }
}
