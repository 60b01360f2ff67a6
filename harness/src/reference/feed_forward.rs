//! Gated MLPs, and the mixtures of them.

use super::math::{add_scaled, map, map_pairs, product, sigmoid, silu, softmax, weighted_sum};
use super::{Route, Rows, Scope};
use crate::config::Config;

fn activate(config: Config, gate: &[f64], up: &[f64]) -> Vec<f64> {
    match config.0["hidden_act"].as_str() {
        Some("silu") => map_pairs(gate, up, |a, b| silu(a) * b),
        Some("situ") => {
            let (beta1, beta2) =
                (config.number("activation_situ_beta"), config.number("activation_situ_linear_beta"));
            map_pairs(gate, up, |a, b| beta1 * (a / beta1).tanh() * sigmoid(a) * beta2 * (b / beta2).tanh())
        }
        other => panic!("unknown `hidden_act` {other:?}"),
    }
}

fn glu(scope: &Scope, [gate, up, down]: [&str; 3], x: &[f64]) -> Vec<f64> {
    scope.linear(down, &activate(scope.config, &scope.linear(gate, x), &scope.linear(up, x)))
}

pub fn dense(scope: &Scope, u: &[f64]) -> Vec<f64> {
    glu(scope, ["gate_proj", "up_proj", "down_proj"], u)
}

/// Chooses the `k` experts with the largest `selection`; `weigh` turns their `scores` into weights.
fn route(selection: &[f64], k: usize, scores: &[f64], weigh: impl Fn(&[f64]) -> Vec<f64>) -> Route {
    let mut ranking: Vec<usize> = (0..selection.len()).collect();
    ranking.sort_by(|&a, &b| selection[b].total_cmp(&selection[a]));
    let margin = ranking.get(k).map_or(f64::INFINITY, |&next| selection[ranking[k - 1]] - selection[next]);
    let chosen = &mut ranking[..k];
    chosen.sort_unstable();
    let weights = weigh(&chosen.iter().map(|&e| scores[e]).collect::<Vec<_>>());
    Route { experts: chosen.iter().map(|&e| e as u32).collect(), weights, margin }
}

fn sum_experts(route: &Route, expert: impl Fn(usize) -> Vec<f64>) -> Vec<f64> {
    weighted_sum(&route.weights, &route.experts.iter().map(|&e| expert(e as usize)).collect::<Rows>())
}

pub fn kimi_mixture(scope: &Scope, u: &[f64]) -> (Vec<f64>, Route) {
    let config = scope.config;
    let scores = map(&scope.linear("gate", u), sigmoid);
    // The bias only selects: it has no part in the weights.
    let selection =
        map_pairs(&scores, &scope.tensor("gate.e_score_correction_bias").values, |s, bias| s + bias);
    let route = route(&selection, config.size("num_experts_per_token"), &scores, |chosen| {
        map(chosen, |s| config.number("routed_scaling_factor") * s / (chosen.iter().sum::<f64>() + 1e-20))
    });
    let routed = |z: &[f64]| {
        sum_experts(&route, |e| glu(&scope.under(&format!("experts.{e}")), ["w1", "w3", "w2"], z))
    };

    let mut output = if config.optional_size("routed_expert_hidden_size").is_some() {
        let mut latent = routed(&scope.linear("routed_expert_down_proj", u));
        if config.flag("latent_moe_use_norm") {
            latent = scope.norm("routed_expert_norm", &latent);
        }
        scope.linear("routed_expert_up_proj", &latent)
    } else {
        routed(u)
    };
    if config.optional_size("num_shared_experts").is_some_and(|count| count > 0) {
        add_scaled(&mut output, 1.0, &dense(&scope.under("shared_experts"), u));
    }
    (output, route)
}

pub fn granite_mixture(scope: &Scope, u: &[f64]) -> (Vec<f64>, Route) {
    let scores = scope.linear("router.layer", u);
    let route = route(&scores, scope.config.size("num_experts_per_tok"), &scores, softmax);
    let output = sum_experts(&route, |e| {
        let both = product(scope.weight("input_linear").row(e), u);
        let (gate, up) = both.split_at(both.len() / 2);
        product(scope.weight("output_linear").row(e), &activate(scope.config, gate, up))
    });
    (output, route)
}
