//! How a token or a patch learns where it is: by rotary angles, and in the vision tower by a stored grid too.

use wastenot_simd::attention::MAX_WIDTH;
use wastenot_simd::{Isa, vector};

/// Fills `turns` with the cosines, then the sines, of `position · theta^(−i / pairs)`.
pub(super) fn fill_turns(theta: f64, position: usize, turns: &mut [f32]) {
    let (cosines, sines) = turns.split_at_mut(turns.len() / 2);
    let (mut angle, ratio) = (position as f64, libm::pow(theta, -1.0 / cosines.len() as f64));
    for (cosine, sine) in cosines.iter_mut().zip(sines) {
        let (y, x) = libm::sincos(angle);
        (*cosine, *sine, angle) = (x as f32, y as f32, angle * ratio);
    }
}

/// Adds the stored grid of positions, resampled bilinearly. Each axis is an index and the number wanted.
pub(super) fn add_position(
    isa: Isa,
    stored: &[f32],
    grid: (usize, usize),
    [y, x]: [(usize, usize); 2],
    patch: &mut [f32],
) {
    let neighbours = |(index, wanted): (usize, usize), stored: usize| {
        let at = ((index as f64 + 0.5) * stored as f64 / wanted as f64 - 0.5).max(0.0);
        let (before, fraction) = (at as usize, at - libm::floor(at));
        [(before, 1.0 - fraction), ((before + 1).min(stored - 1), fraction)]
    };
    for (row, row_share) in neighbours(y, grid.0) {
        for (column, column_share) in neighbours(x, grid.1) {
            let position = &stored[(row * grid.1 + column) * patch.len()..][..patch.len()];
            vector::add_scaled(isa, patch, position, (row_share * column_share) as f32);
        }
    }
}

/// Turns channels `(4i, 4i+1)` by the column and `(4i+2, 4i+3)` by the row. The channels come out sorted by
/// their remainder, which changes no score, since queries and keys are sorted alike.
pub(super) fn turn_heads(isa: Isa, heads: &mut [f32], turns: &[f32]) {
    let (sorted, quarter) = (&mut [0.0; MAX_WIDTH][..turns.len()], turns.len() / 4);
    for head in heads.chunks_mut(turns.len()) {
        for (i, four) in head.as_chunks::<4>().0.iter().enumerate() {
            (0..4).for_each(|remainder| sorted[remainder * quarter + i] = four[remainder]);
        }
        for (pairs, turns) in sorted.chunks_mut(2 * quarter).zip(turns.chunks(2 * quarter)) {
            let ((first, second), (cosines, sines)) = (pairs.split_at_mut(quarter), turns.split_at(quarter));
            vector::turn(isa, first, second, cosines, sines);
        }
        head.copy_from_slice(sorted);
    }
}
