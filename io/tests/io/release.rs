//! The real models: Kimi's by their configs and tables of tensors, and Granite by its weights.

use std::path::PathBuf;
use std::{env, fs};

use safetensors::Dtype;
use serde_json::json;
use tempfile::tempdir;
use wastenot_core::layout::{Part, Tensor};
use wastenot_io::checkpoint::Folder;
use wastenot_io::config::ModelConfig;
use wastenot_io::convert::{Conversion, Settings};
use wastenot_io::machine;

use crate::checkpoints::Virtual;
use crate::convert::convert_from;
use crate::weights::{Weights, probes, relative_error};

fn folder_in(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

/// The config, and every tensor with its type and shape.
fn release(name: &str) -> (ModelConfig, Vec<(String, Dtype, Vec<usize>)>) {
    let folder = folder_in("WASTENOT_REFERENCE_DATA").join("release").join(name);
    let model = ModelConfig::parse(&fs::read(folder.join("config.json")).unwrap()).unwrap();
    let (config, mut tensors) = (model.config, Vec::new());
    for line in fs::read_to_string(folder.join("tensors.tsv")).unwrap().lines().skip(1) {
        let [pattern, dtype, shape, layers, count] = Vec::from_iter(line.split('\t'))[..] else {
            panic!("{line}")
        };
        let has_it = |&layer: &usize| match layers {
            "kda" | "mla" => config.kda_at(layer).is_some() == (layers == "kda"),
            "dense" | "moe" => (layer < config.dense_layers) == (layers == "dense"),
            _ => true,
        };
        let mut names = vec![pattern.to_owned()];
        for (field, numbers) in [
            ("{L}", Vec::from_iter((0..config.layers).filter(has_it))),
            ("{E}", Vec::from_iter(0..config.moe.experts)),
            ("{B}", Vec::from_iter(0..config.vision.map_or(0, |vision| vision.blocks))),
        ] {
            if pattern.contains(field) {
                let numbered =
                    |name: String| numbers.iter().map(move |number| name.replace(field, &number.to_string()));
                names = names.into_iter().flat_map(numbered).collect();
            }
        }
        assert_eq!(names.len().to_string(), count, "{pattern}");
        let (dtype, shape): (Dtype, Vec<usize>) =
            (serde_json::from_value(json!(dtype)).unwrap(), serde_json::from_str(shape).unwrap());
        tensors.extend(names.into_iter().map(|name| (name, dtype, shape.clone())));
    }
    tensors.sort();
    (model, tensors)
}

#[test]
#[ignore = "needs WASTENOT_REFERENCE_DATA"]
fn every_published_tensor_is_used_and_the_presets_are_the_releases() {
    for (name, preset, count) in [("kimi-linear", "kimi-linear", 20_493), ("kimi-k3", "k3", 497_220)] {
        let (model, tensors) = release(name);
        assert_eq!(tensors.len(), count);
        let source = Virtual::new(model.json(), &tensors, count / 20);
        let conversion = Conversion::prepare(&source, &Settings::native(), &[]).unwrap();
        assert_eq!(conversion.ignored_tensors(), [""; 0]);
        let preset = ModelConfig::preset(preset).unwrap();
        assert_eq!(preset.max_context, model.max_context);
        assert_eq!(conversion.model().layout, Settings::native().expected_layout(&preset));
    }
}

/// The embeddings and the head have 2.3 GB each. The tower's tensors and those of later layers are no larger.
#[test]
#[ignore = "needs WASTENOT_REFERENCE_DATA"]
fn the_largest_tensors_of_k3_convert_in_little_memory() {
    let (model, mut tensors) = release("kimi-k3");
    let model = model.with_layers(2).unwrap().with_experts(4).unwrap();
    for (name, _, shape) in &mut tensors {
        if name.contains("block_sparse_moe.gate.") {
            shape[0] = 4;
        }
    }
    let (source, out) = (Virtual::new(model.json(), &tensors, 5180), tempdir().unwrap());
    drop(tensors);
    convert_from(&source, out.path(), &Settings::default()).unwrap();
    let peak_bytes = machine::peak_resident_memory().unwrap();
    println!("peak resident memory: {peak_bytes} bytes");
    assert!(peak_bytes < 2 << 30);
}

#[test]
#[ignore = "needs WASTENOT_GRANITE_CHECKPOINT"]
fn granites_weights_are_within_their_codecs_errors() {
    let source = Folder::open(&folder_in("WASTENOT_GRANITE_CHECKPOINT")).unwrap();
    let [exact, found] = [Settings::native(), Settings::default()].map(|settings| {
        let out = tempdir().unwrap();
        convert_from(&source, out.path(), &settings).unwrap();
        Weights::open(out.path()).times(probes)
    });
    let error =
        |parts: &[Part]| relative_error(&found, &exact, |tensor: &Tensor| parts.contains(&tensor.part));
    let experts = error(&[Part::ExpertGate, Part::ExpertUp, Part::ExpertDown]);
    let attention = error(&[Part::Query, Part::Key, Part::Value, Part::Output]);
    println!("experts {experts:.4}, attention {attention:.4}, head {:.4}", error(&[Part::Head]));
    for p in [
        Part::ExpertGate,
        Part::ExpertUp,
        Part::ExpertDown,
        Part::Query,
        Part::Key,
        Part::Value,
        Part::Output,
    ] {
        println!("{p:?} {}", error(&[p]));
    }
    assert!(experts <= 0.153 && attention <= 0.082);
}
