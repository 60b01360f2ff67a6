//! Draws a token from logits, in time linear in the vocabulary.
//!
//! Temperature comes first, then top-k, top-p and min-p. The same logits, settings and seed give the same
//! token on every machine.

use core::cmp::Ordering;

use wastenot_simd::{Isa, vector};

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

fn mass(candidates: impl IntoIterator<Item = Candidate>) -> u64 {
    // In fixed point, so that the order in which a selection leaves the candidates changes no sum.
    candidates.into_iter().map(|candidate| (candidate.probability * (1u64 << 48) as f32) as u64).sum()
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
        let Sampling { temperature, top_k, top_p, min_p } = self.sampling;
        if !(1.0 / temperature).is_finite() || top_k == 1 {
            let largest = vector::largest(self.isa, logits);
            return logits.iter().position(|&logit| logit == largest).unwrap_or(0) as u32;
        }
        vector::softmax(self.isa, logits, 1.0 / temperature);
        let all = (0..).zip(&*logits).map(|(token, &probability)| Candidate { token, probability });
        let best = vector::largest(self.isa, logits);

        // All tokens below this have less than 1 − p together, so none of them is in the nucleus.
        let negligible = if top_k == 0 { (1.0 - top_p) / logits.len() as f32 } else { 0.0 };
        let mut count = 0;
        for candidate in all.clone().filter(|candidate| candidate.probability >= negligible.min(best)) {
            scratch[count] = candidate;
            count += 1;
        }
        let (mut kept, mut total) = (&mut scratch[..count], 1 << 48);
        if (1..count).contains(&top_k) {
            kept.select_nth_unstable_by(top_k - 1, by_rank);
            kept = &mut kept[..top_k];
            total = mass(kept.iter().copied());
        }
        let last = if top_p < 1.0 {
            last_of_nucleus(kept, (total as f64 * f64::from(top_p)) as u64)
        } else {
            kept.iter().copied().max_by(by_rank).unwrap_or_default()
        };

        let least = last.probability.max(min_p * best);
        let allowed =
            all.filter(|candidate| candidate.probability >= least && by_rank(candidate, &last).is_le());
        let mut left = ((u128::from(self.next_random()) * u128::from(mass(allowed.clone()))) >> 64) as u64;
        let mut drawn = allowed
            .skip_while(|&candidate| left.checked_sub(mass([candidate])).map(|rest| left = rest).is_some());
        drawn.next().unwrap_or(last).token
    }

    /// SplitMix64.
    fn next_random(&mut self) -> u64 {
        self.state = self.state.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.state ^ (self.state >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ (mixed >> 31)
    }
}

/// The candidate at which the mass, by rank, reaches `wanted`. It halves the candidates and sorts nothing.
fn last_of_nucleus(mut candidates: &mut [Candidate], mut wanted: u64) -> Candidate {
    while candidates.len() > 1 {
        let half = candidates.len() / 2;
        candidates.select_nth_unstable_by(half, by_rank);
        let (likelier, rest) = candidates.split_at_mut(half);
        candidates = match wanted.checked_sub(mass(likelier.iter().copied())) {
            None | Some(0) => likelier,
            Some(missing) => {
                wanted = missing;
                rest
            }
        };
    }
    candidates[0]
}
