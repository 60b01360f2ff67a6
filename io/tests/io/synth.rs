//! Containers of random weights.

use std::collections::{BTreeMap, BTreeSet};

use tempfile::{TempDir, tempdir};
use wastenot_core::host::RecordId;
use wastenot_core::layout::Part;
use wastenot_io::RECORD_ALIGN;
use wastenot_io::container::{self, Outcome};
use wastenot_io::convert::{Settings, disk_bytes};
use wastenot_io::synth::synth;

use crate::checkpoints::{GRANITE, K3, KIMI_LINEAR};
use crate::config::config_of;
use crate::folders::{assert_holds, contents};
use crate::weights::{Weights, probes};

fn synthesised(name: &str, settings: &Settings, expert_disk_bytes: Option<u64>, threads: usize) -> TempDir {
    let out = tempdir().unwrap();
    let outcome =
        synth(&config_of(name), out.path(), settings, expert_disk_bytes, BTreeMap::new(), threads, &|_| {});
    assert_eq!(outcome.unwrap(), Outcome::Written);
    out
}

fn rms(values: &[f32]) -> f32 {
    (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt()
}

#[test]
fn matrices_keep_the_size_of_their_input_or_damp_it() {
    for (name, settings) in
        [(K3, Settings::default()), (K3, Settings::native()), (GRANITE, Settings::default())]
    {
        let out = synthesised(name, &settings, None, 2);
        let weights = Weights::open(out.path());
        assert!((rms(&weights.embeddings()) * weights.layout.config.embedding_scale - 1.0).abs() < 0.02);
        for (tensor, products) in weights.times(probes) {
            let expected = match tensor.part {
                Part::Output | Part::ExpertDown | Part::SharedDown | Part::DenseDown => 0.3,
                Part::RoutedUp | Part::VisionOutput | Part::VisionDown => 0.3,
                _ => 1.0,
            };
            // MXFP4's scales are powers of two, so they are up to √2 off.
            assert!((0.6..1.6).contains(&(rms(&products) / expected)), "{tensor:?}: {}", rms(&products));
        }
    }
}

#[test]
fn experts_share_the_disk_that_they_are_given() {
    let settings = Settings::default();
    let layout = settings.expected_layout(&config_of(KIMI_LINEAR));
    let room_bytes = layout.expert_bytes().next_multiple_of(RECORD_ALIGN) as u64;
    for (given_bytes, distinct) in [(0, 1), (5 * room_bytes + 1, 5), (u64::MAX, 64)] {
        let out = synthesised(KIMI_LINEAR, &settings, Some(given_bytes), 3);
        let weights = Weights::open(out.path());
        let experts = layout.expert_records().map(|record| weights.record(RecordId(record)).to_vec());
        assert_eq!(experts.collect::<BTreeSet<_>>().len(), distinct);
        let index_bytes = contents(out.path())["wastenot.index"].len() as u64;
        assert_eq!(
            container::describe(out.path()).unwrap().data_bytes + index_bytes,
            disk_bytes(&layout, Some(given_bytes))
        );
        assert_holds(synthesised(KIMI_LINEAR, &settings, Some(given_bytes), 1).path(), &contents(out.path()));
    }
}
