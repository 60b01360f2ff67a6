//! Decodes from simulated drives: a real container, read through a limit on each drive's rate.
//!
//!     cargo run -p wastenot-io --example drives

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use wastenot_core::host::{ReadError, RecordId};
use wastenot_core::{Logits, Observer, Options, Place, Plan, Run};
use wastenot_io::config::ModelConfig;
use wastenot_io::container::{self, Container, Drive};
use wastenot_io::convert::{Settings, StoredModel};
use wastenot_io::pool::Pool;
use wastenot_io::readers::Records;
use wastenot_io::runner::Runner;
use wastenot_io::{RECORD_ALIGN, isa, machine, synth};

const LAYERS: usize = 6;
const SLOTS: usize = 64;
const TOKENS: u32 = 24;
/// Each drive's rate in MB/s, and its weight.
const SETUPS: [&[(f64, f64)]; 4] = [
    &[(500.0, 1.0)],
    &[(500.0, 1.0), (500.0, 1.0)],
    &[(500.0, 1.0), (250.0, 1.0)],
    &[(500.0, 2.0), (250.0, 1.0)],
];

struct Limited {
    container: Container,
    record_bytes: Vec<usize>,
    /// Each drive's bytes a second, and when it will have delivered all that it has been asked for.
    drives: Vec<(f64, Mutex<Instant>)>,
}

impl Records for Limited {
    fn drives(&self) -> usize {
        self.container.drives()
    }

    fn drive_of(&self, record: RecordId) -> usize {
        self.container.drive_of(record)
    }

    fn read(&self, record: RecordId, buffer: &mut [u8]) -> Result<(), ReadError> {
        let (rate, busy_until) = &self.drives[self.drive_of(record)];
        let transfer = Duration::from_secs_f64(self.record_bytes[record.0 as usize] as f64 / rate);
        let due = {
            let mut busy_until = busy_until.lock().expect("nothing panics under the lock");
            *busy_until = Instant::now().max(*busy_until) + transfer;
            *busy_until
        };
        self.container.read(record, buffer)?;
        thread::sleep(due.saturating_duration_since(Instant::now()));
        Ok(())
    }
}

struct Unwatched;

impl Observer for Unwatched {
    fn logits(&mut self, _: Place, _: &[f32]) {}
}

fn main() -> Result<(), Box<dyn Error>> {
    let (root, threads) = (tempfile::tempdir()?, machine::default_threads());
    let folder = root.path().join("model");
    let config = ModelConfig::preset("kimi-linear").ok_or("no preset")?.with_layers(LAYERS)?;
    synth::synth(&config, &folder, &Settings::default(), Some(256 << 20), BTreeMap::new(), threads, &|_| ())?;

    for (number, setup) in SETUPS.into_iter().enumerate() {
        let drive =
            |(index, &(_, weight))| Drive { folder: root.path().join(format!("{number}-{index}")), weight };
        container::spread(
            &folder,
            &setup.iter().enumerate().map(drive).collect::<Vec<_>>(),
            threads,
            &|_| (),
        )?;
        let container = Container::open(&folder, true)?;
        let options =
            Options { threads, expert_slots: Some(SLOTS), read_align: RECORD_ALIGN, ..Options::new(256) };
        let plan = Plan::within(StoredModel::of(&container)?.layout, options, 1 << 30)?;
        let limited = Limited {
            record_bytes: container.record_bytes().collect(),
            container,
            drives: setup.iter().map(|(rate, _)| (rate * 1e6, Mutex::new(Instant::now()))).collect(),
        };
        let mut runner = Runner::new(Arc::new(limited), &plan, isa::fastest(), Pool::new(threads)?)?;
        runner.preload()?;
        runner.feed(Run::text(0, &[0], Logits::Last), &mut Unwatched)?;
        let started = Instant::now();
        for token in 1..=TOKENS {
            runner.feed(Run::text(0, &[token * 997], Logits::Last), &mut Unwatched)?;
        }
        println!(
            "(MB/s, weight) {setup:?}: {:.2} tokens/s",
            f64::from(TOKENS) / started.elapsed().as_secs_f64()
        );
    }
    Ok(())
}
