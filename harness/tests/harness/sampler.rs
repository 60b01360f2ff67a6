//! The sampler against one that sorts the vocabulary.

use proptest::collection::vec;
use proptest::prelude::*;
use wastenot_core::{Candidate, Sampler, Sampling};
use wastenot_harness::seeded;
use wastenot_io::isa;
use wastenot_simd::Isa;

const DRAWS: usize = 4000;
/// A token this close to a threshold may fall on either side of it in f32.
const MARGIN: f64 = 1e-5;

/// Each token's probability, or `None` if rounding decides which tokens are kept.
fn naive(logits: &[f32], sampling: Sampling) -> Option<Vec<f64>> {
    let mut ranked: Vec<usize> = (0..logits.len()).collect();
    ranked.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let best = logits[ranked[0]];
    let weight = |token: usize| (f64::from(logits[token] - best) / f64::from(sampling.temperature)).exp();
    if sampling.top_k > 0 {
        ranked.truncate(sampling.top_k);
    }
    let total: f64 = ranked.iter().map(|&token| weight(token)).sum();
    let (top_p, min_p) = (f64::from(sampling.top_p), f64::from(sampling.min_p));
    let (mut kept, mut share_before) = (vec![0.0; logits.len()], 0.0);
    for token in ranked {
        let near = |value: f64, threshold: f64| {
            0.0 < threshold && threshold < 1.0 && (value - threshold).abs() < MARGIN
        };
        if near(share_before, top_p) || near(weight(token), min_p) {
            return None;
        }
        if (top_p == 1.0 || share_before < top_p) && weight(token) >= min_p {
            kept[token] = weight(token);
        }
        share_before += weight(token) / total;
    }
    let total: f64 = kept.iter().sum();
    Some(kept.iter().map(|weight| weight / total).collect())
}

fn draws(logits: &[f32], sampling: Sampling, seed: u64, isa: Isa, count: usize) -> Vec<u32> {
    let (mut sampler, mut scratch) =
        (Sampler::new(sampling, seed, isa), vec![Candidate::default(); logits.len()]);
    (0..count).map(|_| sampler.sample(&mut logits.to_vec(), &mut scratch)).collect()
}

/// On a coarse grid, so that there are ties, and with some tokens banned. The longer ones span several of
/// the sampler's blocks.
fn logits() -> impl Strategy<Value = Vec<f32>> {
    let logit =
        prop_oneof![9 => (-16i8..16).prop_map(|step| f32::from(step) / 4.0), 1 => Just(f32::NEG_INFINITY)];
    prop_oneof![vec(logit.clone(), 1..100), vec(logit, 100..700)]
        .prop_filter("all are banned", |logits| logits.iter().any(|logit| logit.is_finite()))
}

fn sampling() -> impl Strategy<Value = Sampling> {
    let (top_k, top_p) = (prop_oneof![Just(0), 1..5usize, 5..20usize], prop_oneof![Just(1.0), 0.01..1f32]);
    (0.2..3f32, top_k, top_p, prop_oneof![Just(0.0), 0.01..0.9f32])
        .prop_map(|(temperature, top_k, top_p, min_p)| Sampling { temperature, top_k, top_p, min_p })
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn draws_follow_the_filtered_distribution(logits in logits(), sampling in sampling(), seed: u64) {
        let expected = naive(&logits, sampling);
        prop_assume!(expected.is_some());
        let mut counts = vec![0.0; logits.len()];
        draws(&logits, sampling, seed, isa::fastest(), DRAWS).iter().for_each(|&token| counts[token as usize] += 1.0);
        for (token, (count, probability)) in counts.into_iter().zip(expected.unwrap()).enumerate() {
            let mean = probability * DRAWS as f64;
            // Five deviations, and a few draws for the skew of rare tokens. A filtered token never comes.
            let allowed = if probability == 0.0 { 0.0 } else { 5.0 * (mean * (1.0 - probability)).sqrt() + 3.0 };
            prop_assert!((count - mean).abs() <= allowed, "token {token}: {count} draws for {mean}");
        }
    }

    #[test]
    fn a_seed_gives_the_same_draws_on_every_instruction_set(logits in logits(), sampling in sampling(), seed: u64) {
        let expected = draws(&logits, sampling, seed, Isa::SCALAR, 32);
        for isa in isa::supported() {
            prop_assert_eq!(&draws(&logits, sampling, seed, isa, 32), &expected);
        }
    }

    #[test]
    fn no_temperature_takes_the_first_of_the_likeliest(logits in logits(), sampling in sampling()) {
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        let first = logits.iter().position(|&logit| logit == best).unwrap() as u32;
        prop_assert_eq!(draws(&logits, Sampling { temperature: 0.0, ..sampling }, 0, isa::fastest(), 2), [first; 2]);
    }
}

/// Half the probability lies in tokens that are each too unlikely for the sampler's first search.
#[test]
fn a_nucleus_reaches_into_a_long_flat_tail() {
    const TAIL: u32 = 8000;
    let mut logits = vec![0.0; 1 + TAIL as usize];
    logits[0] = (TAIL as f32).ln();
    let sampling = Sampling { temperature: 1.0, top_p: 0.9, ..Sampling::GREEDY };
    let drawn = draws(&logits, sampling, 0, isa::fastest(), 900);
    // The nucleus is token 0 and four fifths of the tail, which has four ninths of its probability.
    let (last, in_tail) = (drawn.iter().max().unwrap(), drawn.iter().filter(|&&token| token > 0).count());
    assert!(
        (TAIL * 3 / 4..=TAIL * 4 / 5 + 1).contains(last) && (325..=475).contains(&in_tail),
        "{last}, {in_tail}"
    );
}
