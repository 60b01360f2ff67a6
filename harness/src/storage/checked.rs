//! Holds the engine to the contract of [`Storage`], and keeps a model of what its slots hold.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use wastenot_core::host::{Finished, Read, RecordId, Storage, Urgency};
use wastenot_io::RECORD_ALIGN;

/// What the slots hold, judging only by the reads.
#[derive(Debug, Default)]
pub struct Ledger {
    /// The record that is in each buffer, or on its way there, by the buffer's address.
    holders: BTreeMap<usize, RecordId>,
    /// The records that are on their way.
    pub outstanding: BTreeSet<RecordId>,
    /// Records that came on a guess. Whoever sees one used takes it out.
    pub guessed: BTreeSet<RecordId>,
    /// The records that were delivered, in order.
    pub delivered: Vec<RecordId>,
}

impl Ledger {
    /// Whether the record is in memory or on its way.
    pub fn holds(&self, record: RecordId) -> bool {
        self.holders.values().any(|&held| held == record)
    }
}

/// Fills each buffer with NaNs as it leaves the engine, so that any use of it before it is back shows.
#[allow(missing_docs)]
pub struct Checked<'l, S> {
    pub inner: S,
    pub ledger: &'l RefCell<Ledger>,
}

impl<S> Checked<'_, S> {
    fn note<'m>(&self, (read, outcome): Finished<'m>) -> Finished<'m> {
        let ledger = &mut *self.ledger.borrow_mut();
        ledger.outstanding.remove(&read.record);
        match outcome {
            Ok(()) => ledger.delivered.push(read.record),
            Err(_) => _ = ledger.holders.remove(&read.buffer.as_ptr().addr()),
        }
        (read, outcome)
    }
}

impl<'m, S: Storage<'m>> Storage<'m> for Checked<'_, S> {
    fn submit(&mut self, read: Read<'m>) {
        let (ledger, address) = (&mut *self.ledger.borrow_mut(), read.buffer.as_ptr().addr());
        assert!(address.is_multiple_of(RECORD_ALIGN) && read.buffer.len().is_multiple_of(RECORD_ALIGN));
        assert!(!ledger.holds(read.record), "{:?} is in memory or on its way already", read.record);
        ledger.holders.insert(address, read.record);
        match read.urgency {
            Urgency::Guess => ledger.guessed.insert(read.record),
            _ => ledger.guessed.remove(&read.record),
        };
        ledger.outstanding.insert(read.record);
        read.buffer.fill(0xff);
        self.inner.submit(read);
    }

    fn wait(&mut self) -> Finished<'m> {
        assert!(!self.ledger.borrow().outstanding.is_empty(), "the engine would wait for ever");
        let finished = self.inner.wait();
        self.note(finished)
    }

    fn poll(&mut self) -> Option<Finished<'m>> {
        self.inner.poll().map(|finished| self.note(finished))
    }

    fn withdraw_guesses(&mut self) {
        self.inner.withdraw_guesses();
    }
}
