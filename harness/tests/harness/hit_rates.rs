//! The hit rates of the engine's own cache on the routes of real models, without guesses.

use std::collections::VecDeque;
use std::path::PathBuf;

use wastenot::text::{Tokenizer, folder};
use wastenot_core::{Logits, Options, Route, Run};
use wastenot_harness::engine::{Converted, Steered, options};
use wastenot_harness::storage::{Blocking, Rig};
use wastenot_io::convert::Settings;

const WARM_UP: usize = 20;

/// `[position][layer][rank]`.
type Routes = Vec<Vec<Vec<u32>>>;

fn path_in(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

fn trace(name: &str) -> Routes {
    let text = std::fs::read_to_string(path_in("WASTENOT_REFERENCE_DATA").join("routes").join(name)).unwrap();
    let layers = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["layers"].take();
    text.lines().map(|line| serde_json::from_value(layers(line)).unwrap()).collect()
}

fn engine_rate(converted: &Converted, trace: &Routes, slots: usize) -> f64 {
    let options = Options { context: trace.len(), expert_slots: Some(slots), guesses: 0, ..options(false) };
    let plan = converted.plan(options, 1.0);
    let mut rig = Rig::new(&plan, Blocking::new(&*converted.container));
    let mut steered = Steered::by(|layer: usize, position: usize, routes: &mut [Route]| {
        routes.iter_mut().zip(&trace[position][layer]).for_each(|(route, &expert)| route.expert = expert);
    });
    let [warm, end] = [WARM_UP, trace.len() - WARM_UP].map(|tokens| {
        (0..tokens).for_each(|_| rig.feed(&[0], &mut steered).unwrap());
        rig.engine.counters()
    });
    let (hits, misses) = (end.expert_hits - warm.expert_hits, end.expert_misses - warm.expert_misses);
    hits as f64 / (hits + misses) as f64
}

/// Like the engine, it never evicts an expert that the running layer has chosen.
fn lru_rate(trace: &Routes, slots: usize) -> f64 {
    let (mut cache, mut hits, mut uses) = (VecDeque::new(), 0, 0);
    for (position, layers) in trace.iter().enumerate() {
        for (layer, experts) in layers.iter().enumerate() {
            let before = cache.len();
            cache.retain(|(held_layer, held)| *held_layer != layer || !experts.contains(held));
            if position >= WARM_UP {
                (hits, uses) = (hits + before - cache.len(), uses + experts.len());
            }
            experts.iter().for_each(|&expert| cache.push_front((layer, expert)));
            cache.truncate(slots);
        }
    }
    hits as f64 / uses as f64
}

/// Each target is a number of slots, and the least rate that they must give besides that of LRU.
fn check(name: &str, trace: &Routes, experts: usize, targets: &[(usize, f64)]) {
    let converted = Converted::synthetic(trace[0].len(), experts, trace[0][0].len());
    let missed = targets.iter().filter(|&&(slots, least)| {
        let (rate, lru) = (engine_rate(&converted, trace, slots), lru_rate(trace, slots));
        println!("{name}, {slots} slots: {:.1}%, LRU {:.1}%", 100.0 * rate, 100.0 * lru);
        rate < least.max(lru)
    });
    assert_eq!(missed.collect::<Vec<_>>(), [&(0, 0.0); 0]);
}

#[test]
#[ignore = "needs WASTENOT_REFERENCE_DATA"]
fn kimi_linear() {
    let targets = [(104, 0.0), (208, 0.35), (416, 0.0), (832, 0.61), (3328, 0.0)];
    check("Kimi-Linear", &trace("kimi-linear-300.jsonl"), 256, &targets);
}

#[test]
#[ignore = "needs WASTENOT_REFERENCE_DATA"]
fn olmoe() {
    check("OLMoE", &trace("olmoe-299.jsonl"), 64, &[64, 128, 256, 512, 768].map(|slots| (slots, 0.0)));
}

/// The text is the start of this project's licence, unless `WASTENOT_GRANITE_TOKENS` names a recording.
#[test]
#[ignore = "needs WASTENOT_GRANITE_CHECKPOINT"]
fn granite() {
    let checkpoint = path_in("WASTENOT_GRANITE_CHECKPOINT");
    let mut tokens = match std::env::var_os("WASTENOT_GRANITE_TOKENS") {
        Some(recording) => wastenot_harness::Golden::load(recording.as_ref()).ids("tokens"),
        None => Tokenizer::load(&folder(&checkpoint)).unwrap().encode(include_str!("../../../LICENSE")),
    };
    tokens.truncate(768);
    let converted = Converted::new(&checkpoint, Settings::native());
    let config = converted.layout.config;
    // A position's routes do not depend on the split, so one pass records what decoding would choose.
    let mut trace = vec![vec![Vec::new(); config.layers]; tokens.len()];
    let mut recorder = Steered::by(|layer: usize, position: usize, routes: &mut [Route]| {
        trace[position][layer] = routes.iter().map(|route| route.expert).collect();
    });
    let mut runner = converted.open_whole(Options { context: tokens.len(), ..options(false) });
    runner.feed(Run::text(0, &tokens, Logits::All), &mut recorder).unwrap();
    check("Granite", &trace, config.moe.experts, &[96, 192, 288, 384, 576].map(|slots| (slots, 0.0)));
}
