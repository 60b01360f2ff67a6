//! The stack of layers, with plain or attention residuals (AttnRes), and the head.

use std::iter::zip;

use super::math::{add_scaled, map, map_rows, softmax, weighted_sum};
use super::{Route, Rows, Scope, Trace, attention, feed_forward, kda};

/// One of Granite's multipliers. Kimi has none.
fn multiplier(model: &Scope, key: &str) -> f64 {
    model.config.optional_number(key).unwrap_or(1.0)
}

pub fn embed(model: &Scope, token: u32) -> Vec<f64> {
    let factor = multiplier(model, "embedding_multiplier");
    map(model.weight("model.embed_tokens").row(token as usize), |x| factor * x)
}

pub fn run(model: &Scope, mut x: Rows) -> Trace {
    let block_size = model.config.optional_size("attn_res_block_size");
    let residual_multiplier = multiplier(model, "residual_multiplier");
    let add =
        |x: &mut Rows, update: &Rows| zip(x, update).for_each(|(x, y)| add_scaled(x, residual_multiplier, y));
    let mut bank: Vec<Rows> = Vec::new();
    let mut trace = Trace::default();

    for l in 0..model.config.size("num_hidden_layers") {
        let layer = model.under(&format!("model.layers.{l}"));

        let u = map_rows(&mix(&layer, "self_attention_res", &bank, &x), |u| layer.norm("input_layernorm", u));
        if block_size.is_some_and(|size| l % size == 0) {
            bank.push(x.clone());
            x.iter_mut().for_each(|x| x.fill(0.0));
        }
        let attended = attend(&layer.under("self_attn"), l, &u);
        add(&mut x, &attended);

        let u = map_rows(&mix(&layer, "mlp_res", &bank, &x), |u| layer.norm("post_attention_layernorm", u));
        let (fed, routes) = feed(&layer, l, &u);
        add(&mut x, &fed);

        trace.attention.push(attended);
        trace.feed_forward.push(fed);
        trace.routes.extend(routes);
        trace.hidden.push(x.clone());
    }

    let head = if model.config.flag("tie_word_embeddings") { "model.embed_tokens" } else { "lm_head" };
    let divisor = multiplier(model, "logits_scaling");
    trace.head_input =
        map_rows(&mix(model, "model.output_attn_res", &bank, &x), |x| model.norm("model.norm", x));
    trace.logits = map_rows(&trace.head_input, |x| map(&model.linear(head, x), |logit| logit / divisor));
    trace
}

/// AttnRes: a softmax-weighted mean of the finished blocks and the running sum. With an empty bank, and so
/// always with plain residuals, that is the running sum.
fn mix(scope: &Scope, site: &str, bank: &[Rows], x: &Rows) -> Rows {
    if bank.is_empty() {
        return x.clone();
    }
    let score = |c: &[f64]| scope.linear(&format!("{site}_proj"), &scope.norm(&format!("{site}_norm"), c))[0];
    let at = |t: usize| {
        let candidates: Vec<&[f64]> = bank.iter().chain([x]).map(|block| &block[t][..]).collect();
        let scores: Vec<f64> = candidates.iter().map(|c| score(c)).collect();
        weighted_sum(&softmax(&scores), &candidates)
    };
    (0..x.len()).map(at).collect()
}

fn attend(scope: &Scope, l: usize, u: &Rows) -> Rows {
    if scope.config.is_granite() {
        attention::grouped_query(scope, u)
    } else if scope.config.uses_kda(l) {
        kda::run(scope, u)
    } else {
        attention::latent(scope, u)
    }
}

fn feed(layer: &Scope, l: usize, u: &Rows) -> (Rows, Option<Vec<Route>>) {
    if l < layer.config.optional_size("first_k_dense_replace").unwrap_or(0) {
        return (map_rows(u, |u| feed_forward::dense(&layer.under("mlp"), u)), None);
    }
    let mixture =
        if layer.config.is_granite() { feed_forward::granite_mixture } else { feed_forward::kimi_mixture };
    let (outputs, routes) = u.iter().map(|u| mixture(&layer.under("block_sparse_moe"), u)).unzip();
    (outputs, Some(routes))
}
