//! Grouped-query attention with rotary positions.

use wastenot_simd::{Grid, GridMut, vector};

use super::Pass;
use super::batch::Batch;
use super::cache::{self, Heads};
use crate::arena::Arena;
use crate::config::Gqa;
use crate::layout::decoder::GqaWeights;
use crate::sequence::CacheLayout;
use crate::{Error, Plan};

pub(super) struct Scratch<'s> {
    /// The queries, then the keys, since both are turned alike.
    turned: GridMut<'s>,
    values: GridMut<'s>,
    mixed: GridMut<'s>,
    attention: &'s mut [f32],
}

impl<'s> Scratch<'s> {
    pub fn carve(arena: &mut Arena<'s>, plan: &Plan, gqa: &Gqa, rows: usize) -> Self {
        let cache = CacheLayout::of_decoder(&plan.layout.config, plan.options.exact);
        let [turned, values, mixed] = [gqa.heads + gqa.key_heads, gqa.key_heads, gqa.heads]
            .map(|heads| arena.grid(rows, heads * gqa.head_width));
        Self { turned, values, mixed, attention: cache::carve_scratch(arena, cache, plan.options.threads) }
    }
}

/// Fills `turns` with the cosines, then the sines, of `position · theta^(−i / pairs)`.
pub(super) fn fill_turns(theta: f64, position: usize, turns: &mut [f32]) {
    let (cosines, sines) = turns.split_at_mut(turns.len() / 2);
    let (mut angle, ratio) = (position as f64, libm::pow(theta, -1.0 / cosines.len() as f64));
    for (cosine, sine) in cosines.iter_mut().zip(sines) {
        let (y, x) = libm::sincos(angle);
        (*cosine, *sine, angle) = (x as f32, y as f32, angle * ratio);
    }
}

pub(super) fn mix(
    pass: &mut Pass<'_, '_>,
    gqa: &Gqa,
    weights: &GqaWeights,
    batch: &mut Batch<'_, '_>,
    (input, turns): (Grid<'_>, Grid<'_>),
    out: GridMut<'_>,
    arena: &mut Arena<'_>,
) -> Result<(), Error> {
    let (isa, rows, half) = (pass.isa, input.rows(), gqa.head_width / 2);
    let mut s = Scratch::carve(arena, pass.plan, gqa, rows);
    let (query_columns, [query, key, value]) = (s.mixed.columns(), &weights.query_key_value);
    let mut keys = s.turned.reborrow();
    let queries = keys.take_columns(query_columns);
    pass.project_all(input, &mut [(query, queries), (key, keys), (value, s.values.reborrow())])?;
    pass.each_row(s.turned.reborrow(), |row, heads| {
        let (cosines, sines) = turns.row(row).split_at(half);
        for (first, second) in heads.chunks_mut(gqa.head_width).map(|head| head.split_at_mut(half)) {
            vector::turn(isa, first, second, cosines, sines);
        }
    });

    let turned = s.turned.view();
    let mut heads = Heads {
        queries: turned.part(0..rows, 0..query_columns),
        keys: turned.part(0..rows, query_columns..turned.columns()),
        values: s.values.view(),
        out: s.mixed.reborrow(),
        scale: gqa.scale,
        scratch: s.attention,
    };
    batch.each_segment(|segment| heads.attend_causally(pass.cpu, weights.index, segment));
    pass.project(s.mixed.view(), &weights.output, out)
}
