//! Kimi Delta Attention: a matrix of state for each head, which decays, is corrected, and is read.

use wastenot_simd::kda::{self, Drive};
use wastenot_simd::{Grid, GridMut, activation, vector};

use super::Pass;
use super::batch::{Batch, Segment};
use crate::Error;
use crate::arena::Arena;
use crate::config::Kda;
use crate::layout::decoder::KdaWeights;
use crate::sequence::kda_head_len;

/// Added to the sum of squares of a query or a key.
const LENGTH_EPSILON: f32 = 1e-6;

pub(super) struct Scratch<'s> {
    queries: GridMut<'s>,
    keys: GridMut<'s>,
    /// The recurrence replaces the values by the heads' outputs.
    values: GridMut<'s>,
    decays: GridMut<'s>,
    gates: GridMut<'s>,
    decays_down: GridMut<'s>,
    gates_down: GridMut<'s>,
    strengths: GridMut<'s>,
}

impl<'s> Scratch<'s> {
    pub fn carve(arena: &mut Arena<'s>, kda: &Kda, rows: usize) -> Self {
        let [queries, keys, values, decays, gates] =
            [(); 5].map(|()| arena.grid(rows, kda.heads * kda.head_width));
        let [decays_down, gates_down] = [(); 2].map(|()| arena.grid(rows, kda.head_width));
        Self {
            queries,
            keys,
            values,
            decays,
            gates,
            decays_down,
            gates_down,
            strengths: arena.grid(rows, kda.heads),
        }
    }
}

pub(super) fn mix(
    pass: &mut Pass<'_, '_>,
    kda: &Kda,
    weights: &KdaWeights,
    batch: &mut Batch<'_, '_>,
    input: Grid<'_>,
    out: GridMut<'_>,
    arena: &mut Arena<'_>,
) -> Result<(), Error> {
    let mut s = Scratch::carve(arena, kda, input.rows());
    let [query, key, value] = &weights.query_key_value;
    let gate_out = if weights.gate_up.is_some() { &mut s.gates_down } else { &mut s.gates };
    pass.project_all(
        input,
        &mut [
            (query, s.queries.reborrow()),
            (key, s.keys.reborrow()),
            (value, s.values.reborrow()),
            (&weights.gate, gate_out.reborrow()),
            (&weights.decay_down, s.decays_down.reborrow()),
            (&weights.strength, s.strengths.reborrow()),
        ],
    )?;
    if let Some(gate_up) = &weights.gate_up {
        pass.project(s.gates_down.view(), gate_up, s.gates.reborrow())?;
    }
    pass.project(s.decays_down.view(), &weights.decay_up, s.decays.reborrow())?;
    s.strengths.reborrow().into_rows().for_each(|row| activation::sigmoid(pass.isa, row));
    batch.each_segment(|segment| run_heads(pass, kda, weights, &mut s, segment));
    pass.project(s.values.view(), &weights.output, out)
}

/// Everything between the projections. Heads do not depend on each other, so each is one task.
fn run_heads(
    pass: &Pass<'_, '_>,
    kda: &Kda,
    weights: &KdaWeights,
    s: &mut Scratch<'_>,
    segment: Segment<'_, '_>,
) {
    let (isa, epsilon, width, all) =
        (pass.isa, pass.config.epsilon, kda.head_width, kda.heads * kda.head_width);
    let taps = weights.taps.map(|taps| Grid::new(pass.vector(taps), all));
    let [bias, log_rates, norm] =
        [weights.decay_bias, weights.decay_log_rate, weights.head_norm].map(|v| pass.vector(v));
    let (rows, position) = (segment.rows, segment.position);
    let (gates, strengths) = (s.gates.view(), s.strengths.view());
    let states = segment.sequence.recurrent.chunks_mut(kda_head_len(kda)).skip(weights.index * kda.heads);
    let [queries, keys, values, decays] = [&mut s.queries, &mut s.keys, &mut s.values, &mut s.decays]
        .map(|grid| grid.part(rows.clone(), 0..all).bands(width));

    let heads = queries.zip(keys).zip(values.zip(decays)).zip(states).enumerate();
    pass.cpu.for_each(heads, |(head, (((mut q, mut k), (mut v, mut decay)), state))| {
        if position == 0 {
            state.fill(0.0);
        }
        let (channels, history_len) = (head * width..(head + 1) * width, (kda.taps - 1) * width);
        let (matrix, history) = state.split_at_mut(kda::state_len(width));
        for (index, x) in [&mut q, &mut k, &mut v].into_iter().enumerate() {
            let taps = taps[index].part(0..kda.taps, channels.clone());
            kda::convolve(isa, x.reborrow(), taps, &mut history[index * history_len..][..history_len]);
        }
        kda::normalise(isa, q.reborrow(), 1.0 / libm::sqrtf(width as f32), LENGTH_EPSILON);
        kda::normalise(isa, k.reborrow(), 1.0, LENGTH_EPSILON);
        kda::decay(
            isa,
            decay.reborrow(),
            &bias[channels.clone()],
            libm::expf(log_rates[head]),
            kda.lower_bound,
        );

        let strengths = strengths.part(rows.clone(), head..head + 1);
        kda::recur(
            isa,
            matrix,
            Drive { queries: q.view(), keys: k.view(), decays: decay.view(), strengths },
            v.reborrow(),
        );
        for (output, row) in v.into_rows().zip(rows.clone()) {
            vector::rms_norm(isa, output, norm, epsilon);
            activation::sigmoid_gate(isa, output, &gates.row(row)[channels.clone()]);
        }
    });
}
