//! The routed experts of one layer, for all rows of a pass, so that each expert is read once.
//!
//! Every (row, expert) pair is an *assignment*, and assignments are sorted by expert. They are taken in
//! *waves* that fit the scratch. Within a wave, experts run as they arrive; their outputs are then added in
//! ascending order of expert, so the order of arrival changes no bit.

use core::ops::Range;

use wastenot_simd::{Form, GridMut, Inputs, Matrix, Pick, Shape, activation, prepare, vector};

use super::Pass;
use super::pass::precision;
use super::products::{Product, cost, multiply_all};
use crate::arena::Arena;
use crate::layout::decoder::MoeWeights;
use crate::store::Loaded;
use crate::{Error, Plan, Route};

/// The columns that one task adds up.
const SUM_COLUMNS: usize = 512;

/// The form of the experts' input.
pub(super) fn input_form(plan: &Plan) -> Form {
    Form::new(plan.layout.expert_shapes()[0], precision(plan))
}

/// The assignments of one expert within a wave.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Group {
    expert: usize,
    start: usize,
    len: usize,
}

pub(super) struct Scratch<'s> {
    /// Where each expert's assignments end.
    ends: &'s mut [usize],
    /// For each assignment.
    rows: &'s mut [u32],
    weights: &'s mut [f32],
    groups: &'s mut [Group],
    wave: Wave<'s>,
}

/// A row for each assignment of a wave.
struct Wave<'s> {
    gates: GridMut<'s>,
    ups: GridMut<'s>,
    prepared: &'s mut [u8],
    outputs: GridMut<'s>,
}

impl<'s> Scratch<'s> {
    pub fn carve(arena: &mut Arena<'s>, plan: &Plan, rows: usize) -> Self {
        let (moe, [.., down]) = (&plan.layout.config.moe, plan.layout.expert_shapes());
        let wave = (2 * plan.sizes.batch_rows()).min(rows * moe.chosen);
        Self {
            ends: arena.take(1, moe.experts),
            rows: arena.take(rows, moe.chosen),
            weights: arena.take(rows, moe.chosen),
            groups: arena.take(1, wave.min(moe.experts)),
            wave: Wave {
                gates: arena.grid(wave, moe.width),
                ups: arena.grid(wave, moe.width),
                prepared: arena.take(wave, Form::new(down, precision(plan)).bytes()),
                outputs: arena.grid(wave, down.rows),
            },
        }
    }

    /// A counting sort, which keeps each expert's rows in order.
    fn assign(&mut self, routes: &[Route], chosen: usize) {
        self.ends.fill(0);
        routes.iter().for_each(|route| self.ends[route.expert as usize] += 1);
        self.ends.iter_mut().fold(0, |start, count| start + core::mem::replace(count, start));
        for (index, route) in routes.iter().enumerate() {
            let next = &mut self.ends[route.expert as usize];
            (self.rows[*next], self.weights[*next]) = ((index / chosen) as u32, route.weight);
            *next += 1;
        }
    }

    /// Fills `groups` for the wave from assignment `start` on. Returns their number and the wave's end. An
    /// expert is cut in two only if it has more rows than a wave.
    fn plan_wave(&mut self, start: usize) -> (usize, usize) {
        let (limit, mut count, mut end) = (start + self.wave.gates.rows(), 0, start);
        for (expert, &expert_end) in
            self.ends.iter().enumerate().skip(self.ends.partition_point(|&end| end <= start))
        {
            if expert_end > limit && count > 0 {
                break;
            }
            if expert_end > end {
                let len = expert_end.min(limit) - end;
                self.groups[count] = Group { expert, start: end - start, len };
                (count, end) = (count + 1, end + len);
            }
        }
        (count, end)
    }
}

/// Adds `factor` times each row's weighted experts to its row of `sums`. The experts have been demanded,
/// and `inputs` holds the rows in [`input_form`].
pub(super) fn add_routed(
    pass: &mut Pass<'_, '_>,
    weights: &MoeWeights,
    routes: &[Route],
    inputs: &[u8],
    (mut sums, factor): (GridMut<'_>, f32),
    arena: &mut Arena<'_>,
) -> Result<(), Error> {
    let mut s = Scratch::carve(arena, pass.plan, sums.rows());
    s.assign(routes, pass.config.moe.chosen);
    let mut start = 0;
    while start < routes.len() {
        let (count, end) = s.plan_wave(start);
        let (rows, mut waiting) = (&s.rows[start..end], &mut s.groups[..count]);
        while !waiting.is_empty() {
            pass.weights.advance_experts()?;
            let ready = move_loaded_to_front(waiting, pass.weights.loaded());
            let ready = waiting.split_off_mut(..ready).unwrap_or_default();
            if ready.is_empty() {
                pass.weights.wait()?;
                continue;
            }
            s.wave.run(pass, weights, ready, rows, inputs);
            for group in ready.iter().filter(|group| s.ends[group.expert] <= end) {
                pass.weights.release_expert(group.expert);
            }
        }

        let (isa, outputs, shares) = (pass.isa, s.wave.outputs.view(), &s.weights[start..end]);
        pass.cpu.for_each(sums.reborrow().bands(SUM_COLUMNS).enumerate(), |(band, mut sums)| {
            for (index, (&row, share)) in rows.iter().zip(shares).enumerate() {
                let output = &outputs.row(index)[band * SUM_COLUMNS..][..sums.columns()];
                vector::add_scaled(isa, sums.row_mut(row as usize), output, factor * share);
            }
        });
        start = end;
    }
    Ok(())
}

/// Returns how many groups have their expert in memory. Both kinds keep their order.
fn move_loaded_to_front(groups: &mut [Group], loaded: Loaded<'_, '_>) -> usize {
    let mut ready = 0;
    for index in 0..groups.len() {
        if loaded.expert(groups[index].expert).is_some() {
            groups[ready..=index].rotate_right(1);
            ready += 1;
        }
    }
    ready
}

impl Group {
    fn assignments(&self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

/// Splits off the rows of each group, in ascending order.
fn rows_by_group<'a>(mut grid: GridMut<'a>, groups: &[Group]) -> impl Iterator<Item = GridMut<'a>> + Send {
    let all = grid.rows();
    groups.iter().map(move |group| {
        grid.take_rows(group.start - (all - grid.rows()));
        grid.take_rows(group.len)
    })
}

impl Wave<'_> {
    /// Computes the outputs of `groups`, whose experts are in memory. `rows` has each assignment's input.
    fn run(
        &mut self,
        pass: &Pass<'_, '_>,
        weights: &MoeWeights,
        groups: &[Group],
        rows: &[u32],
        inputs: &[u8],
    ) {
        let (isa, glu, loaded) = (pass.isa, pass.config.glu, pass.weights.loaded());
        let shapes @ [gate, up, down] = pass.plan.layout.expert_shapes();
        let matrix = |group: &Group, index: usize| {
            let record = loaded.expert(group.expert).expect("the expert is in memory");
            Matrix::new(shapes[index], &record[index * gate.bytes()..])
        };
        let cost_of = |shape: Shape| {
            groups.iter().map(|group| cost(shape, shape.rows, group.len)).fold(0, usize::saturating_add)
        };

        let form = input_form(pass.plan);
        let outs =
            rows_by_group(self.gates.reborrow(), groups).zip(rows_by_group(self.ups.reborrow(), groups));
        let products = groups.iter().zip(outs).flat_map(|(group, (gates, ups))| {
            let inputs = Inputs { form, bytes: inputs, pick: Pick::Listed(&rows[group.assignments()]) };
            [(0, gates), (1, ups)].map(|(index, out)| Product {
                matrix: matrix(group, index),
                first_row: 0,
                inputs,
                out,
            })
        });
        multiply_all(pass.cpu, cost_of(gate).saturating_add(cost_of(up)), products);

        let form = Form::new(down, precision(pass.plan));
        let (factors, ups) =
            (pass.weights.factors(weights.expert_inner_factors.map(|f| f.vector)), self.ups.view());
        let mut all =
            self.gates.reborrow().into_rows().zip(self.prepared.chunks_mut(form.bytes())).enumerate();
        let ready = groups
            .iter()
            .flat_map(Group::assignments)
            .filter_map(move |wanted| all.find(|&(index, _)| index == wanted));
        pass.cpu.for_each(ready, |(index, (gate, prepared))| {
            activation::glu(isa, glu, gate, ups.row(index));
            prepare(isa, form, gate, factors, prepared);
        });

        let bytes = &*self.prepared;
        let products =
            groups.iter().zip(rows_by_group(self.outputs.reborrow(), groups)).map(|(group, out)| {
                let inputs = Inputs { form, bytes, pick: Pick::Every { first: group.start, step: 1 } };
                Product { matrix: matrix(group, 2), first_row: 0, inputs, out }
            });
        multiply_all(pass.cpu, cost_of(down), products);
    }
}
