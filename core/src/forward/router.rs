//! Chooses each position's experts.

use wastenot_simd::{Grid, GridMut, Isa, activation, vector};

use super::Pass;
use crate::arena::Arena;
use crate::config::{MAX_CHOSEN, Moe, Routing};
use crate::layout::decoder::MoeWeights;
use crate::{Error, Route};

pub(super) fn carve<'s>(arena: &mut Arena<'s>, moe: &Moe, rows: usize) -> GridMut<'s> {
    arena.grid(rows, moe.experts)
}

/// Writes each row's routes, the best first. Of two equal experts the lower wins.
pub(super) fn route(
    pass: &mut Pass<'_, '_>,
    weights: &MoeWeights,
    input: Grid<'_>,
    routes: &mut [Route],
    arena: &mut Arena<'_>,
) -> Result<(), Error> {
    let (isa, moe) = (pass.isa, pass.config.moe);
    let mut scores = carve(arena, &moe, input.rows());
    pass.project(input, &weights.router, scores.reborrow())?;
    let bias = weights.router_bias.map_or(&[][..], |bias| pass.vector(bias));
    pass.cpu.for_each(scores.into_rows().zip(routes.chunks_mut(moe.chosen)), |(scores, routes)| {
        choose(isa, moe.routing, scores, bias, routes);
    });
    Ok(())
}

fn choose(isa: Isa, routing: Routing, scores: &mut [f32], bias: &[f32], routes: &mut [Route]) {
    let weights = &mut [0.0; MAX_CHOSEN][..routes.len()];
    match routing {
        Routing::Sigmoid { total } => {
            activation::sigmoid(isa, scores);
            keep_best(scores.iter().zip(bias).map(|(score, bias)| score + bias), routes);
            // The bias only selects.
            weights
                .iter_mut()
                .zip(&*routes)
                .for_each(|(weight, route)| *weight = scores[route.expert as usize]);
            vector::scale(isa, weights, total / (weights.iter().sum::<f32>() + 1e-20));
        }
        Routing::Softmax => {
            keep_best(scores.iter().copied(), routes);
            weights.iter_mut().zip(&*routes).for_each(|(weight, route)| *weight = route.weight);
            vector::softmax(isa, weights, 1.0);
        }
    }
    routes.iter_mut().zip(weights).for_each(|(route, weight)| route.weight = *weight);
}

/// Fills `best` with the largest merits, as weights, in descending order.
fn keep_best(merits: impl Iterator<Item = f32>, best: &mut [Route]) {
    for (expert, merit) in merits.enumerate() {
        let mut rank = expert.min(best.len());
        while rank > 0 && merit > best[rank - 1].weight {
            rank -= 1;
        }
        if rank < best.len() {
            best.copy_within(rank..best.len() - 1, rank + 1);
            best[rank] = Route { expert: expert as u32, weight: merit };
        }
    }
}
