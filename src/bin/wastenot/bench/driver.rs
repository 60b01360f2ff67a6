//! What stands in for a user: a routing trace to replay, and a sampler that draws the next tokens.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use wastenot::{Input, Logits, Model, Observer, Place, Sampling, Step};
use wastenot_core::config::Config;
use wastenot_core::{Candidate, Route, Sampler};

use crate::prompt::read_text;

/// The eviction policy needs about this many tokens of a trace to learn it.
const TRACE_WARM_UP: usize = 20;
/// Some slots may never fill, so the warm-up ends here in any case.
const LONGEST_WARM_UP: usize = 64;

#[derive(Deserialize)]
struct TracedToken {
    layers: Vec<Vec<u32>>,
}

fn read_trace(path: &Path, config: &Config) -> Result<Vec<TracedToken>> {
    let (text, named) = (read_text(path)?, || path.display().to_string());
    let mut trace: Vec<TracedToken> = serde_json::Deserializer::from_str(&text)
        .into_iter()
        .collect::<Result<_, _>>()
        .with_context(named)?;
    ensure!(!trace.is_empty(), "{} has no tokens", named());
    let (layers, moe) = (config.moe_layers(), config.moe);
    for (index, token) in trace.iter_mut().enumerate() {
        token.layers.truncate(layers);
        token.layers.iter_mut().for_each(|experts| experts.sort_unstable());
        let fits = |experts: &Vec<u32>| {
            experts.len() == moe.chosen
                && experts.is_sorted_by(|a, b| a < b)
                && experts.iter().all(|&expert| (expert as usize) < moe.experts)
        };
        ensure!(
            token.layers.len() == layers && token.layers.iter().all(fits),
            "{}: token {index} does not choose {} of {} experts in each of {layers} layers",
            named(),
            moe.chosen,
            moe.experts
        );
    }
    Ok(trace)
}

/// Replays the trace, and draws each sequence's next token as a reply would.
pub struct Driver {
    trace: Vec<TracedToken>,
    /// The token of the trace that position 0 replays.
    trace_start: usize,
    dense_layers: usize,
    sampler: Sampler,
    logits: Vec<f32>,
    candidates: Vec<Candidate>,
    drawn: Vec<u32>,
}

impl Observer for Driver {
    fn logits(&mut self, place: Place, logits: &[f32]) {
        logits.clone_into(&mut self.logits);
        self.drawn[place.sequence] = self.sampler.sample(&mut self.logits, &mut self.candidates);
    }

    fn routed(&mut self, layer: usize, place: Place, routes: &mut [Route]) {
        let index = self.trace_start + place.position + place.sequence * self.trace.len() / self.drawn.len();
        if let Some(index) = index.checked_rem(self.trace.len()) {
            let experts = &self.trace[index].layers[layer - self.dense_layers];
            routes.iter_mut().zip(experts).for_each(|(route, &expert)| route.expert = expert);
        }
    }
}

impl Driver {
    pub fn new(model: &Model, routes: Option<&Path>) -> Result<Self> {
        let config = &model.stored().layout.config;
        Ok(Self {
            trace: routes.map_or(Ok(Vec::new()), |path| read_trace(path, config))?,
            trace_start: 0,
            dense_layers: config.dense_layers,
            sampler: Sampler::new(Sampling { temperature: 1.0, ..Sampling::GREEDY }, 0, model.isa()),
            logits: Vec::new(),
            candidates: vec![Candidate::default(); config.vocabulary],
            drawn: vec![0; model.memory().engine.options().sequences],
        })
    }

    /// One more token for each input.
    pub fn decode(&mut self, model: &mut Model, inputs: &mut [Input]) -> Result<()> {
        inputs.iter_mut().zip(&self.drawn).for_each(|(input, &token)| input.push(token));
        let steps = inputs.iter().enumerate().map(|(sequence, input)| Step {
            sequence,
            input,
            most: 1,
            logits: Logits::Last,
        });
        Ok(model.advance(&steps.collect::<Vec<_>>(), self)?)
    }

    pub fn warm_up(&mut self, model: &mut Model) -> Result<()> {
        model.preload()?;
        let (slots, mut input) = (model.memory().engine.sizes().expert_slots, [Input::default()]);
        let preloaded = slots == model.stored().layout.expert_records().len();
        let least = if self.trace.is_empty() { 1 } else { TRACE_WARM_UP.min(self.trace.len() / 2) };
        while input[0].len() < LONGEST_WARM_UP.min(model.context())
            && (input[0].len() < least.max(1) || !preloaded && model.counters().expert_misses < slots as u64)
        {
            self.decode(model, &mut input)?;
        }
        self.trace_start = input[0].len();
        model.reset(0);
        Ok(())
    }
}
