//! Token after token, for one sequence.

use std::hash::{BuildHasher, RandomState};
use std::ops::ControlFlow;

use wastenot_core::{Candidate, Counters, Logits, Observer, Place, Sampler, Sampling};
use wastenot_io::isa;
use wastenot_simd::{Grid, vector};

use super::{Input, Model, Step};
use crate::Error;

/// How to generate.
#[derive(Clone, Debug, PartialEq)]
pub struct Generation {
    /// How tokens are drawn.
    pub sampling: Sampling,
    /// The same seed gives the same tokens.
    pub seed: u64,
    /// The most tokens. The context limits them too.
    pub max_tokens: usize,
    /// Tokens that end the reply. The listener sees them.
    pub stop_ids: Vec<u32>,
}

impl Generation {
    /// The publisher's sampling and stop tokens, a fresh seed, and no limit but the context.
    pub fn for_model(model: &Model) -> Self {
        let format = model.prompter.format().ok();
        let sampling =
            format.map(|format| format.default_sampling()).map_or(Sampling::GREEDY, |defaults| Sampling {
                temperature: defaults.temperature,
                top_k: defaults.top_k,
                top_p: defaults.top_p,
                min_p: 0.0,
            });
        let stop_ids = format.map_or(Vec::new(), |format| format.stop_ids().to_vec());
        // 32 bits are short to type, and survive JSON.
        Self { sampling, seed: RandomState::new().hash_one(()) >> 32, max_tokens: usize::MAX, stop_ids }
    }

    /// Whether the sampling settings are in range.
    pub fn check(&self) -> Result<(), Error> {
        let Sampling { temperature, top_p, min_p, .. } = self.sampling;
        let settings = [("temperature", temperature, 100.0), ("top_p", top_p, 1.0), ("min_p", min_p, 1.0)];
        match settings.into_iter().find(|(_, value, most)| !(0.0..=*most).contains(value)) {
            Some((name, value, most)) => {
                Err(Error::Invalid(format!("{name} must be from 0 to {most}, not {value}")))
            }
            None => Ok(()),
        }
    }
}

/// A token that has just been drawn.
#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    /// Its id.
    pub id: u32,
    /// The logits that it was drawn from.
    pub logits: &'a [f32],
    /// [`Model::counters`] at this moment.
    pub counters: Counters,
}

/// Subtracted from a logit, this gives its token's log-probability.
pub fn log_sum_exp(logits: &[f32]) -> f64 {
    vector::log_sum_exp(isa::fastest(), logits)
}

/// Hears of a generation as it goes, and may stop it. A closure over a [`Token`] is one.
pub trait Listener {
    /// The next token.
    fn token(&mut self, token: Token<'_>) -> ControlFlow<()>;

    /// How many of the prompt's new positions are done, counting a pass's by its share of the layers. Stopping
    /// here may empty the sequence.
    fn prompt_progress(&mut self, _done: usize, _total: usize) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

impl<F: FnMut(Token<'_>) -> ControlFlow<()>> Listener for F {
    fn token(&mut self, token: Token<'_>) -> ControlFlow<()> {
        self(token)
    }
}

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// A stop token was drawn, or a parser met a stop string.
    StopToken,
    /// `max_tokens` were drawn.
    TokenLimit,
    /// The sequence fills the context.
    ContextFull,
    /// The listener asked.
    Stopped,
}

struct Watch<'a> {
    logits: &'a mut Vec<f32>,
    /// Present while the prompt runs.
    listener: Option<&'a mut dyn Listener>,
    done: usize,
    total: usize,
    layers: usize,
}

impl Watch<'_> {
    fn report(&mut self, done: usize) -> ControlFlow<()> {
        self.listener
            .as_mut()
            .map_or(ControlFlow::Continue(()), |listener| listener.prompt_progress(done, self.total))
    }
}

impl Observer for Watch<'_> {
    fn logits(&mut self, _: Place, logits: &[f32]) {
        logits.clone_into(self.logits);
    }

    fn layer_done(&mut self, layer: usize, hidden: Grid<'_>) -> ControlFlow<()> {
        self.report(self.done + hidden.rows() * (layer + 1) / self.layers)
    }

    fn tower_block_done(&mut self, _: usize, _: Grid<'_>) -> ControlFlow<()> {
        self.report(self.done)
    }
}

impl Model {
    /// Continues `input` on sequence 0. If that holds the start of `input`, only the rest is computed.
    pub fn generate(
        &mut self,
        mut input: Input,
        generation: &Generation,
        listener: &mut dyn Listener,
    ) -> Result<Ending, Error> {
        generation.check()?;
        self.check(&input)?;
        let (config, prompt_len) = (self.stored.layout.config, input.len());
        let reused = self.reusable(0, &input);
        let mut sampler = Sampler::new(generation.sampling, generation.seed, self.isa);
        let (mut logits, mut spoiled) = (Vec::new(), Vec::new());
        let mut candidates = vec![Candidate::default(); config.vocabulary];
        while input.len() - prompt_len < generation.max_tokens {
            logits.clear();
            while logits.is_empty() {
                let (done, total) = (self.reusable(0, &input) - reused, prompt_len - reused);
                let listener = (input.len() == prompt_len).then_some(&mut *listener as &mut dyn Listener);
                let step = Step { sequence: 0, input: &input, most: usize::MAX, logits: Logits::Last };
                match self.advance(
                    &[step],
                    &mut Watch { logits: &mut logits, listener, done, total, layers: config.layers },
                ) {
                    Err(Error::Engine(wastenot_core::Error::Cancelled)) => return Ok(Ending::Stopped),
                    outcome => outcome?,
                }
            }
            spoiled.clone_from(&logits);
            let id = sampler.sample(&mut spoiled, &mut candidates);
            let flow = listener.token(Token { id, logits: &logits, counters: self.counters() });
            if generation.stop_ids.contains(&id) {
                return Ok(Ending::StopToken);
            } else if flow.is_break() {
                return Ok(Ending::Stopped);
            } else if input.len() == self.context() {
                return Ok(Ending::ContextFull);
            }
            input.push(id);
        }
        Ok(Ending::TokenLimit)
    }
}
