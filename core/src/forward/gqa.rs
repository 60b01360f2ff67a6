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
    heads.attend_causally(pass.cpu, weights.index, batch);
    if !batch.is_live {
        return Ok(());
    }
    pass.project(s.mixed.view(), &weights.output, out)
}
