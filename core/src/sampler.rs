//! Draws a token from logits, in time linear in the vocabulary.
//!
//! Temperature comes first, then top-k, top-p and min-p. The same logits, settings and seed give the same
//! token on every machine.

use core::cmp::Ordering;

use wastenot_simd::{Isa, vector};

/// Tokens that are skipped together, by their largest probability or by their sum.
const BLOCK: usize = 128;
/// See [`Sampler::last_kept`]. It changes speed only.
const USUAL_TAIL: usize = 1024;
/// A probability of 1 in fixed point, in which the order that a selection leaves changes no sum.
const CERTAIN: u64 = 1 << 48;

/// Which tokens may be drawn, and how boldly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the logits. 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest of the likeliest tokens that have this share of the probability. 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens that are at least this many times as likely as the likeliest. 0 keeps all.
    pub min_p: f32,
}

impl Sampling {
    /// Always the likeliest token.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0 };
}

/// A token and its probability.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Candidate {
    token: u32,
    probability: f32,
}

/// Likelier tokens first, and the lower of two equals.
fn by_rank(a: &Candidate, b: &Candidate) -> Ordering {
    b.probability.total_cmp(&a.probability).then(a.token.cmp(&b.token))
}

/// The probability of `candidates`, in the fixed point of [`CERTAIN`].
fn mass(candidates: &[Candidate]) -> u64 {
    candidates.iter().map(|candidate| (candidate.probability * CERTAIN as f32) as i64 as u64).sum()
}

fn share(mass: u64, share: f32) -> u64 {
    (mass as f64 * f64::from(share)) as u64
}

/// The k-th likeliest. The likelier ones are left before it.
fn kth(candidates: &mut [Candidate], k: usize) -> Candidate {
    *candidates.select_nth_unstable_by(k - 1, by_rank).1
}

/// A stream of draws.
#[derive(Clone, Debug)]
pub struct Sampler {
    sampling: Sampling,
    isa: Isa,
    state: u64,
}

impl Sampler {
    /// The same seed gives the same draws.
    pub fn new(sampling: Sampling, seed: u64, isa: Isa) -> Self {
        Self { sampling, isa, state: seed }
    }

    /// Draws a token, and spoils `logits`. At least one is finite; −∞ bans a token. `scratch` is as long.
    pub fn sample(&mut self, logits: &mut [f32], scratch: &mut [Candidate]) -> u32 {
        let Sampling { temperature, top_k, min_p, .. } = self.sampling;
        if !(1.0 / temperature).is_finite() || top_k == 1 {
            let largest = vector::largest(self.isa, logits);
            return self.at_least(logits, largest).next().unwrap_or_default().token;
        }
        vector::softmax(self.isa, logits, 1.0 / temperature);
        let best = vector::largest(self.isa, logits);
        if let Some(last) = self.last_kept(logits, best, scratch) {
            let (earlier, later) = logits.split_at_mut(last.token as usize + 1);
            drop_below(earlier, last.probability);
            drop_below(later, last.probability.next_up());
        }
        if min_p > 0.0 {
            drop_below(logits, min_p * best);
        }
        self.draw(logits)
    }

    /// The tokens with a value of `least` or more, in order.
    fn at_least(&self, values: &[f32], least: f32) -> impl Iterator<Item = Candidate> {
        let blocks = (0..).step_by(BLOCK).zip(values.chunks(BLOCK));
        blocks
            .filter(move |(_, block)| vector::largest(self.isa, block) >= least)
            .flat_map(|(start, block)| (start..).zip(block))
            .map(|(token, &probability)| Candidate { token, probability })
            .filter(move |candidate| candidate.probability >= least)
    }

    /// The least likely token that top-k and top-p keep, unless they are off.
    fn last_kept(&self, probabilities: &[f32], best: f32, scratch: &mut [Candidate]) -> Option<Candidate> {
        let Sampling { top_k, top_p, .. } = self.sampling;
        if (1..probabilities.len()).contains(&top_k) {
            // Each of the best k blocks has a token that is this likely.
            let peaks = probabilities.chunks(BLOCK).map(|block| vector::largest(self.isa, block));
            let peaks = collect(peaks.map(|probability| Candidate { token: 0, probability }), scratch);
            let least = if top_k <= peaks.len() { kth(peaks, top_k).probability } else { 0.0 };
            let candidates = collect(self.at_least(probabilities, least), scratch);
            let (last, kept) = (kth(candidates, top_k), &mut candidates[..top_k]);
            return Some(if top_p < 1.0 { last_of_nucleus(share(mass(kept), top_p), kept) } else { last });
        }
        // With n the whole vocabulary, the tokens below (1 − p) / n have less than 1 − p together, so none of
        // them is in the nucleus. Where the tail is thin, a far smaller n already finds it.
        let above = |n: usize| self.at_least(probabilities, best.min((1.0 - top_p) / n as f32));
        (top_p < 1.0).then(|| {
            let (mut likely, wanted) = (collect(above(USUAL_TAIL), scratch), share(CERTAIN, top_p));
            if mass(likely) < wanted {
                likely = collect(above(probabilities.len()), scratch);
            }
            last_of_nucleus(wanted, likely)
        })
    }

    /// Draws a block in proportion to its weights, and then a token within it.
    fn draw(&mut self, weights: &[f32]) -> u32 {
        let sums = weights.chunks(BLOCK).map(|block| vector::sum(self.isa, block));
        let total: f64 = sums.clone().map(f64::from).sum();
        let mut left = total * (next_random(&mut self.state) >> 11) as f64 / (1u64 << 53) as f64;
        let start = BLOCK * spend(&mut left, sums);
        (start + spend(&mut left, weights[start..].iter().copied().take(BLOCK))) as u32
    }
}

/// SplitMix64.
fn next_random(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let mixed = (*state ^ (*state >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    mixed ^ (mixed >> 31)
}

fn collect(candidates: impl Iterator<Item = Candidate>, scratch: &mut [Candidate]) -> &mut [Candidate] {
    let count = candidates.fold(0, |count, candidate| {
        scratch[count] = candidate;
        count + 1
    });
    &mut scratch[..count]
}

fn drop_below(probabilities: &mut [f32], least: f32) {
    probabilities
        .iter_mut()
        .for_each(|probability| *probability = if *probability < least { 0.0 } else { *probability });
}

/// Takes `weights` from `left`, and returns where it runs out. If rounding leaves some, that is at the last
/// weight above zero.
fn spend(left: &mut f64, weights: impl Iterator<Item = f32>) -> usize {
    let mut last = 0;
    for (index, weight) in weights.map(f64::from).enumerate().filter(|&(_, weight)| weight > 0.0) {
        if *left < weight {
            return index;
        }
        (*left, last) = (*left - weight, index);
    }
    last
}

/// The candidate at which the mass, by rank, reaches `wanted`. It halves the candidates and sorts nothing.
fn last_of_nucleus(mut wanted: u64, mut candidates: &mut [Candidate]) -> Candidate {
    while candidates.len() > 1 {
        let half = candidates.len() / 2;
        candidates.select_nth_unstable_by(half, by_rank);
        let (likelier, rest) = candidates.split_at_mut(half);
        candidates = match wanted.checked_sub(mass(likelier)) {
            None | Some(0) => likelier,
            Some(missing) => {
                wanted = missing;
                rest
            }
        };
    }
    candidates[0]
}
