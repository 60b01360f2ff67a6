//! The decoder, from tokens to logits.

use core::ops::Range;

use wastenot_simd::{GridMut, vector};

use super::batch::{Batch, rows_of, split, wanted_rows};
use super::pass::prepare_rows;
use super::residual::Residual;
use super::{Pass, experts, gqa, kda, mla, mlp, router};
use crate::arena::Arena;
use crate::config::Attention;
use crate::layout::decoder::{FeedForward, Head, Layer, Mixer, MoeWeights};
use crate::{Error, IMAGE_ROW, Observer, Plan, Route, Run, Sequence};

/// Rows of a batch for each row of logits held at once.
const BATCH_ROWS_PER_LOGIT_ROW: usize = 16;

/// What lives through a whole pass.
struct Scratch<'s> {
    residual: Residual<'s>,
    /// For each row, with rotary positions: cosines, then sines.
    turns: GridMut<'s>,
    routes: &'s mut [Route],
    expert_inputs: &'s mut [u8],
    /// For each row, with latent experts: their input, then their sum.
    latents: GridMut<'s>,
    /// For each row of a batch: a sub-layer's input and output.
    input: GridMut<'s>,
    output: GridMut<'s>,
}

impl<'s> Scratch<'s> {
    fn carve(arena: &mut Arena<'s>, plan: &Plan, rows: usize) -> Self {
        let (config, batch_rows) = (&plan.layout.config, rows.min(plan.sizes.batch_rows()));
        Self {
            residual: Residual::carve(arena, config, rows),
            turns: arena
                .grid(rows, if let Attention::Grouped(gqa) = config.attention { gqa.head_width } else { 0 }),
            routes: arena.take(rows, config.moe.chosen),
            expert_inputs: arena.take(rows, experts::input_form(plan).bytes()),
            latents: arena.grid(rows, config.moe.latent.map_or(0, |latent| latent.width)),
            input: arena.grid(batch_rows, config.hidden),
            output: arena.grid(batch_rows, config.hidden),
        }
    }
}

fn logit_rows(plan: &Plan) -> usize {
    (plan.sizes.batch_rows() / BATCH_ROWS_PER_LOGIT_ROW)
        .max(plan.options.sequences)
        .min(plan.sizes.batch_rows())
}

/// The pass's own scratch, and that of its hungriest step.
pub(super) fn scratch_bytes(plan: &Plan) -> u64 {
    let (config, chunk_rows, rows) = (&plan.layout.config, plan.sizes.chunk_rows, plan.sizes.batch_rows());
    let steps = [
        Arena::measure(|arena| config.kda.map(|kda| kda::Scratch::carve(arena, &kda, rows))),
        match &config.attention {
            Attention::Latent(mla) => Arena::measure(|arena| mla::Scratch::carve(arena, plan, mla, rows)),
            Attention::Grouped(gqa) => Arena::measure(|arena| gqa::Scratch::carve(arena, plan, gqa, rows)),
        },
        Arena::measure(|arena| mlp::carve(arena, config.dense_width.max(config.moe.shared_width), rows)),
        Arena::measure(|arena| router::carve(arena, &config.moe, rows)),
        Arena::measure(|arena| experts::Scratch::carve(arena, plan, chunk_rows)),
        Arena::measure(|arena| arena.grid(logit_rows(plan), config.vocabulary)),
    ];
    Arena::measure(|arena| Scratch::carve(arena, plan, chunk_rows))
        .saturating_add(steps.into_iter().fold(0, u64::max))
}

pub(crate) struct Decoder<'a, 'm> {
    pass: Pass<'a, 'm>,
    batch: Batch<'a, 'm>,
    /// In the whole pass.
    rows: usize,
    s: Scratch<'a>,
    /// Each step carves its own scratch from here.
    pool: &'a mut [u8],
    observer: &'a mut dyn Observer,
}

impl<'a, 'm> Decoder<'a, 'm> {
    pub fn new(
        pass: Pass<'a, 'm>,
        sequences: &'a mut [Sequence<'m>],
        runs: &'a [Run<'a>],
        scratch: &'a mut [u8],
        observer: &'a mut dyn Observer,
    ) -> Self {
        let (rows, mut arena) = (runs.iter().map(|run| run.tokens.len()).sum(), Arena::over(scratch));
        let s = Scratch::carve(&mut arena, pass.plan, rows);
        Self {
            pass,
            batch: Batch { runs, sequences, rows: 0..0 },
            rows,
            s,
            pool: arena.into_rest(),
            observer,
        }
    }

    pub fn run<'w>(mut self, layers: impl Iterator<Item = &'w Layer>, head: &Head) -> Result<(), Error> {
        let config = self.pass.config;
        self.pass.weights.load_vectors(0..config.layers + 1)?;
        self.embed()?;
        for (index, layer) in layers.enumerate() {
            self.guess_experts(index, layer)?;
            for rows in self.batches(0..self.rows) {
                self.mix(index, layer, rows)?;
            }
            // Nothing but the head reads what the last feed-forward part adds.
            let is_last = index + 1 == config.layers;
            let first = if is_last { wanted_rows(self.batch.runs).next().unwrap_or(self.rows) } else { 0 };
            self.feed_forward(index, layer, first..self.rows)?;
            if self.observer.layer_done(index, self.s.residual.sums(0..self.rows).view()).is_break() {
                return Err(Error::Cancelled);
            }
        }
        self.logits(head)
    }

    fn batches(&self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        split(rows, self.pass.plan.sizes.batch_rows())
    }

    fn embed(&mut self) -> Result<(), Error> {
        let (isa, config) = (self.pass.isa, self.pass.config);
        for (run, rows) in rows_of(self.batch.runs) {
            self.pass.weights.embed(run.tokens, self.s.residual.sums(rows.clone()).into_rows())?;
            let mut images = run.image_rows.chunks(config.hidden);
            for (row, &token) in self.s.residual.sums(rows.clone()).into_rows().zip(run.tokens) {
                match token {
                    IMAGE_ROW => row.copy_from_slice(images.next().expect("image rows were counted")),
                    _ => vector::scale(isa, row, config.embedding_scale),
                }
            }
            if let Attention::Grouped(gqa) = config.attention {
                let start = self.batch.sequences[run.sequence].len;
                let turns = self.s.turns.part(rows, 0..gqa.head_width);
                self.pass.each_row(turns, |row, turns| gqa::fill_turns(gqa.rope_theta, start + row, turns));
            }
        }
        Ok(())
    }

    /// `x += Mixer(input)`, for one batch.
    fn mix(&mut self, index: usize, layer: &Layer, rows: Range<usize>) -> Result<(), Error> {
        let Self { pass, batch, s, .. } = self;
        let (config, arena) = (pass.config, &mut Arena::over(self.pool));
        let [mut input, mut output] =
            [&mut s.input, &mut s.output].map(|grid| grid.part(0..rows.len(), 0..config.hidden));
        s.residual.read(pass, &layer.mixer_entry, index, rows.clone(), input.reborrow());
        s.residual.begin_layer(pass, index, rows.clone());
        batch.rows = rows.clone();
        let (input, out) = (input.view(), output.reborrow());
        match (&layer.mixer, &config.kda, &config.attention) {
            (Mixer::Kda(weights), Some(kda), _) => kda::mix(pass, kda, weights, batch, input, out, arena)?,
            (Mixer::Mla(weights), _, Attention::Latent(mla)) => {
                mla::mix(pass, mla, weights, batch, input, out, arena)?
            }
            (Mixer::Gqa(weights), _, Attention::Grouped(gqa)) => {
                let turns = s.turns.view().part(rows.clone(), 0..gqa.head_width);
                gqa::mix(pass, gqa, weights, batch, (input, turns), out, arena)?;
            }
            _ => unreachable!("the layers were laid out from this config"),
        }
        pass.add(s.residual.sums(rows), output.view(), config.residual_scale);
        Ok(())
    }

    /// `x += FeedForward(input)`.
    fn feed_forward(&mut self, index: usize, layer: &Layer, live: Range<usize>) -> Result<(), Error> {
        let (hidden, scale) = (self.pass.config.hidden, self.pass.config.residual_scale);
        for rows in self.batches(live.clone()) {
            let input = self.s.input.part(0..rows.len(), 0..hidden);
            self.s.residual.read(&self.pass, &layer.feed_forward_entry, index + 1, rows.clone(), input);
            let in_trunk = match &layer.feed_forward {
                FeedForward::Dense(mlp) => Some(mlp),
                // The disk starts here, and the shared expert hides part of the wait.
                FeedForward::Moe(moe) => {
                    self.route(index, moe, rows.clone(), live.clone()).map(|()| moe.shared.as_ref())?
                }
            };
            if let Some(mlp) = in_trunk {
                let [input, mut output] =
                    [&mut self.s.input, &mut self.s.output].map(|grid| grid.part(0..rows.len(), 0..hidden));
                mlp::run(&mut self.pass, mlp, input.view(), output.reborrow(), &mut Arena::over(self.pool))?;
                self.pass.add(self.s.residual.sums(rows), output.view(), scale);
            }
        }
        match &layer.feed_forward {
            FeedForward::Moe(moe) if !live.is_empty() => self.add_experts(moe, live),
            _ => Ok(()),
        }
    }

    /// Chooses a batch's experts and prepares their input. The last batch of `live` starts the reads.
    fn route(
        &mut self,
        index: usize,
        moe: &MoeWeights,
        rows: Range<usize>,
        live: Range<usize>,
    ) -> Result<(), Error> {
        let Self { pass, s, .. } = self;
        let (chosen, form) = (pass.config.moe.chosen, experts::input_form(pass.plan));
        let mut input = s.input.view().part(0..rows.len(), 0..pass.config.hidden);
        let routes = &mut s.routes[rows.start * chosen..rows.end * chosen];
        router::route(pass, moe, input, routes, &mut Arena::over(self.pool))?;
        for (row, routes) in rows.clone().zip(routes.chunks_mut(chosen)) {
            routes.sort_unstable_by_key(|route| route.expert);
            self.observer.routed(index, self.batch.place(row), routes);
        }
        if rows.end == live.end {
            pass.weights.demand_experts(moe.index, &s.routes[live.start * chosen..], chosen)?;
        }

        let mut latents = s.latents.part(rows.clone(), 0..s.latents.columns());
        if let Some(down) = &moe.routed_down {
            pass.project(input, down, latents.reborrow())?;
            input = latents.view();
        }
        let factors = pass.weights.factors(moe.expert_input_factors.map(|factors| factors.vector));
        prepare_rows(
            pass.cpu,
            form,
            factors,
            input,
            1,
            input.columns(),
            &mut s.expert_inputs[rows.start * form.bytes()..],
        );
        latents.into_rows().for_each(|sum| sum.fill(0.0));
        Ok(())
    }

    fn add_experts(&mut self, moe: &MoeWeights, live: Range<usize>) -> Result<(), Error> {
        let batches = self.batches(live.clone());
        let Self { pass, s, .. } = self;
        let (config, width, arena) = (pass.config, s.latents.columns(), &mut Arena::over(self.pool));
        let routes = &s.routes[live.start * config.moe.chosen..];
        let inputs = &s.expert_inputs[live.start * experts::input_form(pass.plan).bytes()..];
        let Some(up) = &moe.routed_up else {
            return experts::add_routed(
                pass,
                moe,
                routes,
                inputs,
                (s.residual.sums(live), config.residual_scale),
                arena,
            );
        };
        experts::add_routed(pass, moe, routes, inputs, (s.latents.part(live, 0..width), 1.0), arena)?;
        for rows in batches {
            let (mut sums, mut output) =
                (s.latents.part(rows.clone(), 0..width), s.output.part(0..rows.len(), 0..config.hidden));
            if let Some(norm) = moe.routed_norm {
                pass.rms_norm(sums.reborrow(), norm, config.epsilon);
            }
            pass.project(sums.view(), up, output.reborrow())?;
            pass.add(s.residual.sums(rows), output.view(), config.residual_scale);
        }
        Ok(())
    }

    /// When decoding one row, asks the layer's router before its mixer has run, and reads the likeliest
    /// experts meanwhile.
    fn guess_experts(&mut self, index: usize, layer: &Layer) -> Result<(), Error> {
        let Self { pass, s, .. } = self;
        let guesses = pass.plan.options.guesses.min(pass.config.moe.chosen);
        if let FeedForward::Moe(moe) = &layer.feed_forward
            && self.rows == 1
            && guesses > 0
            && pass.weights.guessing_pays()
        {
            s.residual.read(pass, &layer.feed_forward_entry, index, 0..1, s.input.reborrow());
            router::route(pass, moe, s.input.view(), s.routes, &mut Arena::over(self.pool))?;
            pass.weights.guess_experts(moe.index, &s.routes[..guesses]);
        }
        Ok(())
    }

    fn logits(&mut self, head: &Head) -> Result<(), Error> {
        let Self { pass, batch, s, .. } = self;
        let (isa, config, runs) = (pass.isa, pass.config, batch.runs);
        for some in split(0..wanted_rows(runs).count(), logit_rows(pass.plan)) {
            let rows = || wanted_rows(runs).skip(some.start).take(some.len());
            let mut input = s.input.part(0..some.len(), 0..config.hidden);
            s.residual.read(pass, &head.entry, config.layers, rows(), input.reborrow());
            input.reborrow().into_rows().for_each(|row| vector::scale(isa, row, config.logit_scale));
            let mut logits = Arena::over(self.pool).grid(some.len(), config.vocabulary);
            pass.project(input.view(), &head.matrix, logits.reborrow())?;
            for (row, logits) in rows().zip(logits.into_rows()) {
                if !vector::all_finite(isa, logits) {
                    return Err(Error::NotFinite);
                }
                self.observer.logits(batch.place(row), logits);
            }
        }
        Ok(())
    }
}
