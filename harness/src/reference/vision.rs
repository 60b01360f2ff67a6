//! K3's vision tower and projector, for still images.

use std::f64::consts::{FRAC_2_PI, SQRT_2};
use std::iter::zip;

use super::math::{add_scaled, attend, map, map_rows, part, turn};
use super::{Rows, Scope, Tensor};

/// Not in the config: it is what PyTorch's RMS norm uses when it is given none.
const TOWER_EPSILON: f64 = f32::EPSILON as f64;

/// A preprocessed image.
#[derive(Clone, Debug)]
pub struct Image {
    /// Patches in each row of the grid. This and the number of rows are even.
    pub columns: usize,
    /// The normalised patches, row by row, each laid out `[channel, y, x]`.
    pub patches: Rows,
}

/// The stages of an image's way to the decoder.
#[derive(Clone, Debug)]
pub struct ImageTrace {
    /// Each patch before the first block.
    pub tower_input: Rows,
    /// Each patch after the final norm.
    pub tower_output: Rows,
    /// One decoder input for each 2 × 2 cell of patches.
    pub embeddings: Rows,
}

pub fn encode(scope: &Scope, image: &Image) -> ImageTrace {
    let tower = scope.under("vision_tower");
    let (rows, columns) = (image.patches.len() / image.columns, image.columns);

    let mut p = map_rows(&image.patches, |patch| tower.linear("patch_embed.proj", patch));
    for (index, p) in p.iter_mut().enumerate() {
        add_position(
            p,
            tower.weight("patch_embed.pos_emb"),
            [index / columns, index % columns],
            [rows, columns],
        );
    }
    let tower_input = p.clone();
    for b in 0..scope.config.size("vt_num_hidden_layers") {
        run_block(&tower.under(&format!("encoder.blocks.{b}")), &mut p, columns);
    }
    let tower_output = map_rows(&p, |p| tower.rms("encoder.final_layernorm", p, TOWER_EPSILON));

    let projector = scope.under("mm_projector");
    let mut embeddings = Rows::new();
    for y in (0..rows).step_by(2) {
        for x in (0..columns).step_by(2) {
            let cell = [(y, x), (y, x + 1), (y + 1, x), (y + 1, x + 1)];
            let merged = cell.map(|(y, x)| &tower_output[y * columns + x][..]).concat();
            let projected = projector.linear("proj.2", &map(&projector.linear("proj.0", &merged), gelu));
            embeddings.push(projector.rms("post_norm", &projected, scope.config.number("projector_ln_eps")));
        }
    }
    ImageTrace { tower_input, tower_output, embeddings }
}

/// Adds the entry at `[y, x]` of `table`, resampled bilinearly to `[rows, columns]`.
fn add_position(p: &mut [f64], table: &Tensor, [y, x]: [usize; 2], [rows, columns]: [usize; 2]) {
    for (row, row_share) in neighbours(y, rows, table.shape[0]) {
        for (column, column_share) in neighbours(x, columns, table.shape[1]) {
            add_scaled(p, row_share * column_share, part(table.row(row), column, table.shape[2]));
        }
    }
}

/// The two stored entries around entry `i` of `wanted`, with half-pixel centres, and the share of each.
fn neighbours(i: usize, wanted: usize, stored: usize) -> [(usize, f64); 2] {
    let t = ((i as f64 + 0.5) * stored as f64 / wanted as f64 - 0.5).max(0.0);
    [(t as usize, 1.0 - t.fract()), ((t as usize + 1).min(stored - 1), t.fract())]
}

fn run_block(block: &Scope, p: &mut Rows, columns: usize) {
    let heads = block.config.size("vt_num_attention_heads");
    let d = block.config.size("qkv_hidden_size") / heads;
    let qkv = map_rows(p, |p| block.linear("wqkv", &block.rms("norm0", p, TOWER_EPSILON)));

    let mut o = vec![Vec::new(); p.len()];
    for h in 0..heads {
        let [mut q, mut k, v] =
            [0, 1, 2].map(|run| map_rows(&qkv, |qkv| part(qkv, run * heads + h, d).to_vec()));
        for (index, head) in q.iter_mut().enumerate().chain(k.iter_mut().enumerate()) {
            rotate(head, index / columns, index % columns);
        }
        for (o, q) in zip(&mut o, &q) {
            o.extend(attend(q, &k, &v, (d as f64).sqrt().recip()));
        }
    }
    for (p, o) in zip(p, o) {
        add_scaled(p, 1.0, &block.linear("wo", &o));
        let inner = map(&block.linear("mlp.fc0", &block.rms("norm1", p, TOWER_EPSILON)), gelu_tanh);
        add_scaled(p, 1.0, &block.linear("mlp.fc1", &inner));
    }
}

/// Adjacent pairs turn by the column and by the row in turn.
fn rotate(head: &mut [f64], y: usize, x: usize) {
    for i in 0..head.len() / 4 {
        let theta = 10000f64.powf(-4.0 * i as f64 / head.len() as f64);
        turn(head, 4 * i, 4 * i + 1, x as f64 * theta);
        turn(head, 4 * i + 2, 4 * i + 3, y as f64 * theta);
    }
}

fn gelu_tanh(x: f64) -> f64 {
    0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

fn gelu(x: f64) -> f64 {
    0.5 * x * (1.0 + libm::erf(x / SQRT_2))
}
