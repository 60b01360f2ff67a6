//! Multi-head latent attention, in its absorbed form: queries are moved into the latent space, where one
//! cached vector a position serves every head as key and as value.

use wastenot_simd::{Grid, GridMut, activation, vector};

use super::Pass;
use super::batch::Batch;
use super::cache::{self, Heads};
use crate::arena::Arena;
use crate::config::Mla;
use crate::layout::decoder::MlaWeights;
use crate::sequence::CacheLayout;
use crate::{Error, Plan};

/// The epsilon of the two inner norms, whatever the model's is.
const INNER_EPSILON: f32 = 1e-6;

pub(super) struct Scratch<'s> {
    queries_down: GridMut<'s>,
    queries: GridMut<'s>,
    /// The latent, then the shared key.
    latents: GridMut<'s>,
    gates: GridMut<'s>,
    latent_queries: GridMut<'s>,
    latent_values: GridMut<'s>,
    values: GridMut<'s>,
    attention: &'s mut [f32],
}

impl<'s> Scratch<'s> {
    pub fn carve(arena: &mut Arena<'s>, plan: &Plan, mla: &Mla, rows: usize) -> Self {
        let cache = CacheLayout::of_decoder(&plan.layout.config, plan.options.exact);
        Self {
            queries_down: arena.grid(rows, mla.query_rank.unwrap_or(0)),
            queries: arena.grid(rows, mla.heads * (mla.key_width + mla.shared_key_width)),
            latents: arena.grid(rows, cache.shape.key_width),
            gates: arena.grid(rows, if mla.output_gate { mla.heads * mla.value_width } else { 0 }),
            latent_queries: arena.grid(rows, mla.heads * cache.shape.key_width),
            latent_values: arena.grid(rows, mla.heads * mla.latent_width),
            values: arena.grid(rows, mla.heads * mla.value_width),
            attention: cache::carve_scratch(arena, cache, plan.options.threads),
        }
    }
}

pub(super) fn mix(
    pass: &mut Pass<'_, '_>,
    mla: &Mla,
    weights: &MlaWeights,
    batch: &mut Batch<'_, '_>,
    input: Grid<'_>,
    out: GridMut<'_>,
    arena: &mut Arena<'_>,
) -> Result<(), Error> {
    let (isa, rows, latent) = (pass.isa, input.rows(), mla.latent_width);
    let mut s = Scratch::carve(arena, pass.plan, mla, rows);
    let query_out = if weights.query_up.is_some() { &mut s.queries_down } else { &mut s.queries };
    let [query, latents] =
        [(&weights.query, query_out.reborrow()), (&weights.latent_down, s.latents.reborrow())];
    match &weights.gate {
        Some(gate) => pass.project_all(input, &mut [query, latents, (gate, s.gates.reborrow())])?,
        None => pass.project_all(input, &mut [query, latents])?,
    }
    if let Some((norm, query_up)) = &weights.query_up {
        pass.rms_norm(s.queries_down.reborrow(), *norm, INNER_EPSILON);
        pass.project(s.queries_down.view(), query_up, s.queries.reborrow())?;
    }

    // A head's query becomes `Wkᵀ qn ‖ qr`, to meet the cached `c ‖ e`.
    pass.project(s.queries.view(), &weights.keys, s.latent_queries.reborrow())?;
    let (queries, norm, query_width) =
        (s.queries.view(), pass.vector(weights.latent_norm), mla.key_width + mla.shared_key_width);
    let positions = s.latent_queries.reborrow().into_rows().zip(s.latents.reborrow().into_rows());
    pass.cpu.for_each(positions.enumerate(), |(row, (latent_queries, key))| {
        for (moved, query) in latent_queries.chunks_mut(key.len()).zip(queries.row(row).chunks(query_width)) {
            moved[latent..].copy_from_slice(&query[mla.key_width..]);
        }
        vector::rms_norm(isa, &mut key[..latent], norm, INNER_EPSILON);
    });

    let mut heads = Heads {
        queries: s.latent_queries.view(),
        keys: s.latents.view(),
        values: s.latents.view().part(0..rows, 0..latent),
        out: s.latent_values.reborrow(),
        scale: 1.0 / libm::sqrtf(query_width as f32),
        scratch: s.attention,
    };
    heads.attend_causally(pass.cpu, weights.index, batch);
    if !batch.is_live {
        return Ok(());
    }

    pass.project(s.latent_values.view(), &weights.values, s.values.reborrow())?;
    if weights.gate.is_some() {
        let gates = s.gates.view();
        pass.each_row(s.values.reborrow(), |row, values| {
            activation::sigmoid_gate(isa, values, gates.row(row))
        });
    }
    pass.project(s.values.view(), &weights.output, out)
}
