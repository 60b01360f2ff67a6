//! Times one draw from Kimi's 163,840 logits, beside the softmax that every draw but a greedy one needs.

use criterion::Criterion;
use wastenot_core::{Candidate, Sampler, Sampling};
use wastenot_simd::vector;

const VOCABULARY: usize = 163_840;

/// Logits whose probabilities fall with their rank to this power, in random places.
fn zipf(power: f32) -> Vec<f32> {
    let mut logits: Vec<_> = (1..=VOCABULARY).map(|rank| -power * (rank as f32).ln()).collect();
    fastrand::Rng::with_seed(0).shuffle(&mut logits);
    logits
}

pub fn time(criterion: &mut Criterion) {
    let (isa, plain) = (wastenot_io::isa::fastest(), Sampling { temperature: 1.0, ..Sampling::GREEDY });
    let settings = [
        ("greedy", Sampling::GREEDY),
        ("unfiltered", plain),
        ("top-k 40", Sampling { top_k: 40, ..plain }),
        ("top-p 0.95", Sampling { top_p: 0.95, ..plain }),
        ("min-p 0.05", Sampling { min_p: 0.05, ..plain }),
    ];
    let (mut spoiled, mut scratch) = (Vec::new(), vec![Candidate::default(); VOCABULARY]);
    for (name, logits) in [("peaked", zipf(1.5)), ("flat", zipf(0.5))] {
        let mut group = criterion.benchmark_group(format!("sample/{name}"));
        group.bench_function("softmax alone", |bencher| {
            bencher.iter(|| {
                spoiled.clone_from(&logits);
                vector::softmax(isa, &mut spoiled, 1.0);
            });
        });
        for (name, sampling) in settings {
            let mut sampler = Sampler::new(sampling, 0, isa);
            group.bench_function(name, |bencher| {
                bencher.iter(|| {
                    spoiled.clone_from(&logits);
                    sampler.sample(&mut spoiled, &mut scratch)
                });
            });
        }
    }
}
