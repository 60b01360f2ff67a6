//! The generated checkpoints are fit to judge an engine by.

use std::collections::BTreeMap;
use std::path::Path;

use proptest::prelude::*;
use safetensors::{Dtype, SafeTensors};
use wastenot_harness::random::{Architecture, any_architecture};
use wastenot_harness::reference::Model;
use wastenot_harness::{Deviation, Fixture, seeded};

fn layout(folder: &Path) -> BTreeMap<String, (Dtype, Vec<usize>)> {
    let mut layout = BTreeMap::new();
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().is_some_and(|it| it == "safetensors") && !path.ends_with("golden.safetensors") {
            for (name, view) in SafeTensors::deserialize(&std::fs::read(path).unwrap()).unwrap().iter() {
                layout.insert(name.into(), (view.dtype(), view.shape().into()));
            }
        }
    }
    layout
}

#[test]
fn a_fixtures_config_gives_its_names_types_and_shapes() {
    for fixture in Fixture::ALL {
        let folder = tempfile::tempdir().unwrap();
        Architecture { config: Model::load(&fixture.path()).config, seed: 0 }.write_checkpoint(folder.path());
        assert_eq!(layout(folder.path()), layout(&fixture.path()));
    }
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn rounding_errors_stay_within_the_f32_tolerance(architecture in any_architecture()) {
        let folder = tempfile::tempdir().unwrap();
        architecture.write_checkpoint(folder.path());
        let mut model = Model::load(folder.path());
        let (mut prompt, mut images) = (architecture.prompt(8), Vec::new());
        if let Some(placeholder) = architecture.image_placeholder() {
            prompt.insert(3, placeholder);
            images.push(architecture.image(2, 4));
        }
        let exact = model.forward_with_images(&prompt, &images);
        let logits = exact.logits.concat();
        prop_assert_eq!(logits.len(), (8 + 2 * images.len()) * architecture.vocabulary());
        let size = (logits.iter().map(|logit| logit * logit).sum::<f64>() / logits.len() as f64).sqrt();
        prop_assert!((0.2..5.0).contains(&size), "the logits have an RMS of {size}");

        // Errors of up to four f32 steps in every weight stand in for an engine's rounding.
        let mut rng = fastrand::Rng::with_seed(architecture.seed);
        for weight in model.tensors.values_mut().flat_map(|tensor| &mut tensor.values) {
            *weight *= 1.0 + 8.0 * f64::from(f32::EPSILON) * (rng.f64() - 0.5);
        }
        let rounded = model.forward_with_images(&prompt, &images);
        let decided = exact.decided_positions(1e-4);
        prop_assume!(decided > 0);
        Deviation::between(&rounded.logits[..decided].concat(), &exact.logits[..decided].concat())
            .assert_within(Deviation::F32_TOLERANCE, "logits");
    }
}
