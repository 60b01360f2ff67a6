//! Causal softmax attention: Kimi's multi-head latent attention (MLA) and Granite's grouped queries.

use super::math::{attend, map_pairs, map_rows, part, sigmoid, turn};
use super::{Rows, Scope};

const INNER_NORM_EPSILON: f64 = 1e-6;

/// MLA in its unabsorbed form: every head's keys and values are expanded from the latent.
pub fn latent(scope: &Scope, u: &Rows) -> Rows {
    let config = scope.config;
    let [heads, n, r, v, rank] =
        ["num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"]
            .map(|key| config.size(key));

    let q = map_rows(u, |u| match config.optional_size("q_lora_rank") {
        Some(_) => {
            let compressed = scope.rms("q_a_layernorm", &scope.linear("q_a_proj", u), INNER_NORM_EPSILON);
            scope.linear("q_b_proj", &compressed)
        }
        None => scope.linear("q_proj", u),
    });
    let w = map_rows(u, |u| scope.linear("kv_a_proj_with_mqa", u));
    let kv = map_rows(&w, |w| {
        scope.linear("kv_b_proj", &scope.rms("kv_a_layernorm", &w[..rank], INNER_NORM_EPSILON))
    });

    let mut o = vec![Vec::new(); u.len()];
    for h in 0..heads {
        // The last r channels of a key are shared by all heads and, despite their name, never rotated.
        let keys: Rows =
            (0..u.len()).map(|s| [&part(&kv[s], h, n + v)[..n], &w[s][rank..]].concat()).collect();
        let values = map_rows(&kv, |kv| part(kv, h, n + v)[n..].to_vec());
        for t in 0..u.len() {
            o[t].extend(attend(
                part(&q[t], h, n + r),
                &keys[..=t],
                &values[..=t],
                ((n + r) as f64).sqrt().recip(),
            ));
        }
    }
    if config.flag("mla_use_output_gate") {
        for t in 0..u.len() {
            o[t] = map_pairs(&o[t], &scope.linear("g_proj", &u[t]), |o, gate| o * sigmoid(gate));
        }
    }
    map_rows(&o, |o| scope.linear("o_proj", o))
}

/// Rotary attention in which each run of consecutive query heads shares one key and value head.
pub fn grouped_query(scope: &Scope, u: &Rows) -> Rows {
    let config = scope.config;
    let (heads, d) = (config.size("num_attention_heads"), config.granite_head_width());
    let group = heads / config.size("num_key_value_heads");
    let (theta, scale) = (config.number("rope_theta"), config.number("attention_multiplier"));
    let rotated = |head: &[f64], t: usize| {
        let mut x = head.to_vec();
        for i in 0..d / 2 {
            turn(&mut x, i, i + d / 2, t as f64 * theta.powf(-2.0 * i as f64 / d as f64));
        }
        x
    };

    let [q, k, v] = ["q_proj", "k_proj", "v_proj"].map(|name| map_rows(u, |u| scope.linear(name, u)));
    let mut o = vec![Vec::new(); u.len()];
    for h in 0..heads {
        let keys: Rows = (0..u.len()).map(|s| rotated(part(&k[s], h / group, d), s)).collect();
        let values = map_rows(&v, |v| part(v, h / group, d).to_vec());
        for t in 0..u.len() {
            o[t].extend(attend(&rotated(part(&q[t], h, d), t), &keys[..=t], &values[..=t], scale));
        }
    }
    map_rows(&o, |o| scope.linear("o_proj", o))
}
