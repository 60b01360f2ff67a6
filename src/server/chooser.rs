//! From logits to a request's next token: biases, penalties, constraints, the draw, and log-probabilities.

use std::collections::HashMap;

use wastenot_core::{Candidate, Sampler, Sampling};
use wastenot_simd::Isa;

use super::error::ApiError;
use super::grammar::{Constraint, Grammar, Grammars};
use crate::log_sum_exp;
use crate::text::Channel;

/// All that a request says about its tokens.
pub(super) struct Rules {
    pub sampling: Sampling,
    pub seed: u64,
    pub bias: Vec<(u32, f32)>,
    /// Taken from the logit of each token that the reply has.
    pub presence_penalty: f32,
    /// The same, for each time that it has it.
    pub frequency_penalty: f32,
    /// Scales the logit of each token of the prompt or the reply, away from being drawn.
    pub repetition_penalty: f32,
    pub grammar: Option<Grammar>,
    /// How many alternatives come with each token's log-probability, if that is wanted.
    pub top_logprobs: Option<usize>,
}

/// Tokens and their log-probabilities, as the model gave them.
pub(super) struct Logprobs {
    pub chosen: (u32, f32),
    /// Likeliest first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    fn new(logits: &[f32], chosen: u32, count: usize) -> Self {
        let total = log_sum_exp(logits);
        let entry = |(id, logit): (u32, f32)| (id, (f64::from(logit) - total) as f32);
        let (mut top, mut least) = (Vec::<(u32, f32)>::with_capacity(count + 1), f32::NEG_INFINITY);
        for (id, &logit) in (0..).zip(logits) {
            if logit > least {
                top.insert(top.partition_point(|&(_, other)| other >= logit), (id, logit));
                if top.len() > count {
                    least = top.remove(count).1;
                }
            }
        }
        Self { chosen: entry((chosen, logits[chosen as usize])), top: top.into_iter().map(entry).collect() }
    }
}

/// Buffers as long as the vocabulary, which all requests share.
pub(super) struct Scratch {
    logits: Vec<f32>,
    candidates: Vec<Candidate>,
}

impl Scratch {
    pub fn new(vocabulary: usize) -> Self {
        Self { logits: vec![0.0; vocabulary], candidates: vec![Candidate::default(); vocabulary] }
    }
}

/// Draws one reply's tokens. They depend on nothing but its rules and its logits.
pub(super) struct Chooser {
    sampler: Sampler,
    constraint: Option<Constraint>,
    /// How often the reply has each token. Those of the prompt alone have 0.
    counts: HashMap<u32, u32>,
}

impl Chooser {
    pub fn new(rules: &Rules, prompt: &[u32], isa: Isa) -> Self {
        let penalised = if rules.repetition_penalty == 1.0 { &[] } else { prompt };
        let counts = penalised.iter().filter(|&&id| id != wastenot_core::IMAGE_ROW).map(|&id| (id, 0));
        let sampler = Sampler::new(rules.sampling, rules.seed, isa);
        Self { sampler, constraint: None, counts: counts.collect() }
    }

    /// The next token of `channel`, unless the reply has outgrown its grammar. Only content has log-probabilities.
    pub fn choose(
        &mut self,
        rules: &mut Rules,
        model_logits: &[f32],
        channel: Channel,
        grammars: &Grammars,
        scratch: &mut Scratch,
    ) -> Result<Option<(u32, Option<Logprobs>)>, ApiError> {
        let logits = scratch.logits.as_mut_slice();
        logits.copy_from_slice(model_logits);
        self.adjust(rules, logits);
        if let Some(grammar) = rules.grammar.take() {
            self.constraint = Some(Constraint::new(grammar));
        }
        if let Some(constraint) = &mut self.constraint
            && !constraint.restrict(grammars, logits)?
        {
            return Ok(None);
        }
        let id = self.sampler.sample(logits, &mut scratch.candidates);
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(grammars, id);
        }
        *self.counts.entry(id).or_default() += 1;
        let count = rules.top_logprobs.filter(|_| channel == Channel::Content && grammars.is_text(id));
        Ok(Some((id, count.map(|count| Logprobs::new(model_logits, id, count)))))
    }

    fn adjust(&self, rules: &Rules, logits: &mut [f32]) {
        for (&id, &count) in &self.counts {
            let logit = &mut logits[id as usize];
            *logit = if *logit > 0.0 {
                *logit / rules.repetition_penalty
            } else {
                *logit * rules.repetition_penalty
            };
            if count > 0 {
                *logit -= rules.presence_penalty + rules.frequency_penalty * count as f32;
            }
        }
        for &(id, bias) in &rules.bias {
            logits[id as usize] += bias;
        }
    }
}
