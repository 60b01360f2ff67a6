//! Kimi Delta Attention, as its recurrence.

use super::math::{add_scaled, dot, map, map_pairs, map_rows, part, sigmoid, silu, weighted_sum};
use super::{Rows, Scope};

pub fn run(scope: &Scope, u: &Rows) -> Rows {
    let config = scope.config.section("linear_attn_config");
    let (heads, d) = (config.size("num_heads"), config.size("head_dim"));
    let log_decay = |a: f64, z: f64| match config.optional_number("gate_lower_bound") {
        Some(bound) => bound * sigmoid(a * z),
        None => -a * softplus(z),
    };
    let low_rank = |name: &str, u: &[f64]| {
        scope.linear(&format!("{name}_b_proj"), &scope.linear(&format!("{name}_a_proj"), u))
    };

    let [q, k, v] = ["q", "k", "v"].map(|name| project_and_convolve(scope, name, u));
    let z =
        map_rows(u, |u| map_pairs(&low_rank("f", u), &scope.tensor("dt_bias").values, |f, bias| f + bias));
    let gate = map_rows(u, |u| {
        if config.flag("use_full_rank_gate") { scope.linear("g_proj", u) } else { low_rank("g", u) }
    });

    let mut y = vec![Vec::new(); u.len()];
    for h in 0..heads {
        let a = scope.tensor("A_log").values[h].exp();
        let mut state = vec![vec![0.0; d]; d]; // [key channel][value channel]
        for t in 0..u.len() {
            let query = map(&unit(part(&q[t], h, d)), |q| q / (d as f64).sqrt());
            let key = unit(part(&k[t], h, d));
            for (row, &z) in state.iter_mut().zip(part(&z[t], h, d)) {
                let decay = log_decay(a, z).exp();
                row.iter_mut().for_each(|m| *m *= decay);
            }
            let beta = sigmoid(dot(scope.weight("b_proj").row(h), &u[t]));
            let delta = map_pairs(part(&v[t], h, d), &weighted_sum(&key, &state), |v, old| beta * (v - old));
            for (row, &key) in state.iter_mut().zip(&key) {
                add_scaled(row, key, &delta);
            }
            let o = scope.norm("o_norm", &weighted_sum(&query, &state));
            y[t].extend(map_pairs(&o, part(&gate[t], h, d), |o, gate| o * sigmoid(gate)));
        }
    }
    map_rows(&y, |y| scope.linear("o_proj", y))
}

/// A projection, then a causal convolution of each channel whose last tap is the newest, then SiLU.
fn project_and_convolve(scope: &Scope, name: &str, u: &Rows) -> Rows {
    let p = map_rows(u, |u| scope.linear(&format!("{name}_proj"), u));
    let taps = scope.weight(&format!("{name}_conv1d"));
    let channel = |t: usize, c: usize| {
        silu(taps.row(c).iter().rev().zip(p[..=t].iter().rev()).map(|(tap, p)| tap * p[c]).sum())
    };
    (0..u.len()).map(|t| (0..p[t].len()).map(|c| channel(t, c)).collect()).collect()
}

fn unit(x: &[f64]) -> Vec<f64> {
    let length = (dot(x, x) + 1e-6).sqrt();
    map(x, |x| x / length)
}

fn softplus(x: f64) -> f64 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}
