//! The interleavings of the read hand-off with up to two preemptions. A lost read shows as a deadlock.

use loom::model::Builder;
use wastenot_core::host::Urgency::{self, Demand, Guess};

use super::*;

/// Each record is one byte, its own number.
struct Numbers {
    drives: usize,
}

impl Records for Numbers {
    fn drives(&self) -> usize {
        self.drives
    }

    fn drive_of(&self, record: RecordId) -> usize {
        record.0 as usize % self.drives
    }

    fn read(&self, record: RecordId, buffer: &mut [u8]) -> Result<(), ReadError> {
        buffer[0] = record.0 as u8;
        Ok(())
    }
}

/// Submits records 1, 2, … with these urgencies, then does `rest`.
fn model(drives: usize, threads: usize, urgencies: &'static [Urgency], rest: fn(&mut Readers)) {
    let mut builder = Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(move || {
        let mut readers = Readers::new(Arc::new(Numbers { drives }), threads).unwrap();
        for (number, &urgency) in (1..).zip(urgencies) {
            readers.submit(Read { record: RecordId(number), urgency, buffer: vec![0].leak() });
        }
        rest(&mut readers);
    });
}

fn both_come_back_once(readers: &mut Readers) {
    let mut numbers = [(); 2].map(|()| {
        let (read, outcome) = readers.wait();
        match outcome {
            Ok(()) => assert_eq!(u32::from(read.buffer[0]), read.record.0),
            Err(error) => assert_eq!((error, read.urgency, read.buffer[0]), (ReadError::Withdrawn, Guess, 0)),
        }
        read.record.0
    });
    numbers.sort_unstable();
    assert_eq!(numbers, [1, 2]);
    assert!(readers.poll().is_none());
}

#[test]
fn a_guess_held_back_by_a_demand_still_runs() {
    model(1, 2, &[Demand, Guess], both_come_back_once);
}

#[test]
fn two_drives_deliver_to_one_engine() {
    model(2, 1, &[Demand, Demand], both_come_back_once);
}

#[test]
fn a_guess_is_either_read_or_withdrawn() {
    model(1, 2, &[Guess, Demand], |readers| {
        readers.withdraw_guesses();
        both_come_back_once(readers);
    });
}

#[test]
fn dropping_with_reads_outstanding_ends_every_thread() {
    model(1, 2, &[Demand, Guess], |_| {});
}
