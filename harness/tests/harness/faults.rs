//! Whatever the disk or the caller does, the outcome is the right logits or a typed error.

use std::cell::RefCell;
use std::ops::ControlFlow;

use fastrand::Rng;
use wastenot_core::host::{Host, SingleThread};
use wastenot_core::layout::RecordKind;
use wastenot_core::{Error, Logits, Observer, Options, Place, Run};
use wastenot_harness::Fixture;
use wastenot_harness::engine::{Converted, Recording, options};
use wastenot_harness::storage::{Blocking, Checked, Faulty, Ledger, Rig};
use wastenot_io::convert::Settings;
use wastenot_io::isa;
use wastenot_simd::Grid;

struct Cancelling {
    after_layer: Option<usize>,
    recording: Recording,
}

impl Observer for Cancelling {
    fn logits(&mut self, place: Place, logits: &[f32]) {
        self.recording.logits(place, logits);
    }

    fn layer_done(&mut self, layer: usize, _: Grid<'_>) -> ControlFlow<()> {
        if self.after_layer == Some(layer) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

/// The layer and the expert of a record, counted anew from the order in `layout`'s documentation.
fn expected_name(converted: &Converted, record: u32) -> Option<String> {
    let (index, config) =
        (converted.layout.expert_records().position(|it| it == record)?, converted.layout.config);
    let (layer, expert) = (config.dense_layers + index / config.moe.experts, index % config.moe.experts);
    Some(format!("(layer {layer}, expert {expert})"))
}

#[test]
fn faults_and_cancellations_give_an_error_or_the_same_logits() {
    let (mut totals, mut errors, mut expert_errors, mut cancelled) = ([0; 6], 0, 0, 0);
    for fixture in Fixture::ALL {
        let converted = Converted::new(&fixture.path(), Settings::default());
        let tokens = fixture.golden().ids("p19.tokens");
        let expected = Recording::of(&mut converted.open_whole(options(false)), &tokens);
        for seed in 0..16 {
            let mut rng = Rng::with_seed(seed);
            let expert_slots = [None, Some(1), Some(3), Some(12)][seed as usize % 4];
            let share = [0.0, 0.4, 0.9, 1.0][seed as usize / 4];
            let plan = converted.plan(Options { expert_slots, ..options(false) }, share);
            let ledger = RefCell::new(Ledger::default());
            let inner = Faulty::new(Blocking::new(&*converted.container), &converted.container, seed);
            let mut rig = Rig::new(&plan, Checked { inner, ledger: &ledger });

            const TROUBLED_PASSES: usize = 40;
            for pass in 0.. {
                let (start, troubled) = (rig.engine.sequences()[0].len(), pass < TROUBLED_PASSES);
                if start == tokens.len() {
                    if !troubled {
                        break;
                    }
                    rig.engine.sequence_mut(0).reset();
                    continue;
                }
                let disk = &mut rig.storage.inner;
                disk.fault_rate = if troubled { rng.choice([0.0, 0.01, 0.05, 0.3]).unwrap() } else { 0.0 };
                let after_layer = (troubled && rng.u8(..8) == 0).then(|| rng.u8(..3).into());
                let mut observer = Cancelling { after_layer, recording: Recording::default() };
                let end = tokens.len().min(start + rng.choice([1, 1, 1, 7]).unwrap());
                let outcome = rig.feed(&tokens[start..end], &mut observer);

                let (found, due) =
                    (observer.recording.logit_bits(), expected.bits_at(start..end, tokens.len()));
                assert!(
                    found == due || outcome.is_err() && due.starts_with(found),
                    "{fixture:?}, seed {seed}"
                );
                assert_eq!(rig.engine.sequences()[0].len(), if outcome.is_ok() { end } else { 0 });
                let struck = std::mem::take(&mut rig.storage.inner.struck);
                match outcome {
                    Ok(()) => assert_eq!(after_layer, None),
                    Err(Error::Cancelled) if after_layer.is_some() => cancelled += 1,
                    Err(error @ Error::Read { record, kind, cause }) => {
                        assert!(struck.contains(&(record, cause)), "{error}, after {struck:?}");
                        let name = expected_name(&converted, record.0);
                        assert_eq!(name.is_some(), matches!(kind, RecordKind::Expert { .. }));
                        assert!(name.iter().all(|name| error.to_string().contains(name)), "{error}");
                        (errors, expert_errors) = (errors + 1, expert_errors + name.iter().count());
                    }
                    Err(other) => panic!("{fixture:?}, seed {seed}: {other}"),
                }
            }
            let it = rig.storage.inner.injected;
            let counts = [it.delayed, it.reordered, it.withdrawn, it.failed, it.shortened, it.corrupted];
            totals.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
        }
    }
    println!("delayed, reordered, withdrawn, failed, shortened, corrupted: {totals:?}");
    println!("{errors} passes failed, {expert_errors} of them on an expert; {cancelled} were cancelled");
    assert!(totals.iter().all(|&count| count > 0) && expert_errors > 0 && cancelled > 0);
}

#[test]
fn refused_and_empty_runs_change_nothing() {
    for fixture in Fixture::ALL {
        let converted = Converted::new(&fixture.path(), Settings::native());
        let tokens = fixture.golden().ids("p19.tokens");
        let plan = converted.plan(Options { context: 19, sequences: 2, ..options(false) }, 0.0);
        let expected = Recording::of(&mut converted.open(&plan, isa::fastest()), &tokens);
        let mut recording = Recording::default();
        let mut rig = Rig::new(&plan, Blocking::new(&*converted.container));
        rig.feed(&tokens[..9], &mut recording).unwrap();

        assert_eq!(rig.feed(&tokens, &mut recording), Err(Error::ContextFull { tokens: 28, context: 19 }));
        for token in [converted.layout.config.vocabulary as u32, u32::MAX] {
            assert!(matches!(rig.feed(&[0, token], &mut recording), Err(Error::UnknownToken { .. })));
        }
        let [empty, rest] = [Run::text(1, &[], Logits::Last), Run::text(0, &tokens[9..], Logits::All)];
        for runs in [&[][..], &[empty], &[empty, rest]] {
            let host = Host { storage: &mut rig.storage, workers: &SingleThread };
            rig.engine.forward(host, runs, &mut recording).unwrap();
        }
        assert!(recording.logit_bits() == expected.logit_bits(), "{fixture:?}");
    }
}
