//! The steps of Kimi Delta Attention for one head.

use crate::isa::{Simd, dispatch};
use crate::math::{exp, softplus, times_sigmoid};
use crate::vector::{dot_on, scale_on};
use crate::{Grid, GridMut, Isa};

/// The state's value channels are stored in strips of this many, `[strip][key][channel]`. Strips do not
/// depend on each other, so one of them stays in L1 through all the rows of a prompt.
const STRIP: usize = 64;
/// Vectors updated together: enough independent sums to hide most of an FMA's latency.
const VECTORS: usize = 4;

/// The floats in the state of a head of `width` channels.
pub const fn state_len(width: usize) -> usize {
    width * width.next_multiple_of(STRIP)
}

/// `x ← silu(causal convolution of x)`, each channel on its own, row after row.
///
/// `taps` has a row for each tap, the newest last. `history` holds the inputs before the first row, oldest
/// first, and is moved on past the last.
pub fn convolve(isa: Isa, mut x: GridMut<'_>, taps: Grid<'_>, history: &mut [f32]) {
    let (width, past) = (x.columns(), taps.rows() - 1);
    assert!(taps.columns() == width && history.len() == past * width);
    dispatch!(isa, |s| {
        for row in 0..x.rows() {
            s.update(
                x.row_mut(row),
                #[inline(always)]
                |newest, at| {
                    let mut sum = s.mul(newest, s.load_up_to(&taps.row(past)[at..]));
                    let mut newer = newest;
                    for tap in (0..past).rev() {
                        let kept = &mut history[tap * width..][at..width];
                        let older = s.load_up_to(kept);
                        s.store_up_to(newer, kept);
                        sum = s.fma(older, s.load_up_to(&taps.row(tap)[at..]), sum);
                        newer = older;
                    }
                    times_sigmoid(s, sum, sum)
                },
            );
        }
    });
}

/// Scales each row to the given length, with `epsilon` added to its sum of squares.
pub fn normalise(isa: Isa, mut x: GridMut<'_>, length: f32, epsilon: f32) {
    dispatch!(isa, |s| {
        for row in 0..x.rows() {
            let x = x.row_mut(row);
            scale_on(s, x, length / libm::sqrtf(dot_on(s, x, x) + epsilon));
        }
    });
}

/// `z ← exp(g)`, with `g = λ · σ(rate · (z + bias))` for a lower bound λ, or else
/// `g = −rate · softplus(z + bias)`.
pub fn decay(isa: Isa, mut z: GridMut<'_>, bias: &[f32], rate: f32, lower_bound: Option<f32>) {
    assert_eq!(z.columns(), bias.len());
    dispatch!(isa, |s| {
        for row in 0..z.rows() {
            s.update(
                z.row_mut(row),
                #[inline(always)]
                |z, at| {
                    let z = s.add(z, s.load_up_to(&bias[at..]));
                    exp(
                        s,
                        match lower_bound {
                            Some(bound) => times_sigmoid(s, s.splat(bound), s.mul(z, s.splat(rate))),
                            None => s.mul(softplus(s, z), s.splat(-rate)),
                        },
                    )
                },
            );
        }
    });
}

/// What drives the recurrence, a row for each position.
#[derive(Clone, Copy, Debug)]
pub struct Drive<'a> {
    /// `q`, normalised.
    pub queries: Grid<'a>,
    /// `k`, normalised.
    pub keys: Grid<'a>,
    /// The factor by which each key channel of the state decays.
    pub decays: Grid<'a>,
    /// `b`, in one column.
    pub strengths: Grid<'a>,
}

/// For each row: `M ← decay ⊙ M`, `δ = b · (v − Mᵀk)`, `M ← M + k δᵀ`, and `v ← Mᵀq`.
pub fn recur(isa: Isa, state: &mut [f32], drive: Drive<'_>, mut values: GridMut<'_>) {
    let width = values.columns();
    assert_eq!(state.len(), state_len(width));
    dispatch!(isa, |s| recur_on(s, state.as_chunks_mut().0, drive, &mut values));
}

#[inline(always)]
fn recur_on<S: Simd>(s: S, state: &mut [[f32; STRIP]], drive: Drive<'_>, values: &mut GridMut<'_>) {
    let width = values.columns();
    for first in (0..width).step_by(VECTORS * S::LANES) {
        let strip = &mut state[first / STRIP * width..][..width];
        // A single row meets its state in RAM, so the next strip is fetched while this one is rewritten.
        let next_strip = if first / STRIP * STRIP + STRIP < width { width * STRIP } else { 0 };
        let offset = first % STRIP / (VECTORS * S::LANES) * (VECTORS * S::LANES);
        for row in 0..values.rows() {
            let (query, key) = (&drive.queries.row(row)[..width], &drive.keys.row(row)[..width]);
            let (decay, strength) = (&drive.decays.row(row)[..width], s.splat(drive.strengths.row(row)[0]));
            let value = values.row_mut(row);

            let mut delta = [s.splat(0.0); VECTORS];
            for i in 0..width {
                let decayed_key = s.splat(decay[i] * key[i]);
                for v in 0..VECTORS {
                    delta[v] = s.fma(s.load(&strip[i][offset + v * S::LANES..]), decayed_key, delta[v]);
                }
            }
            for v in 0..VECTORS {
                let wanted = s.load_up_to(&value[width.min(first + v * S::LANES)..]);
                delta[v] = s.mul(s.sub(wanted, delta[v]), strength);
            }

            let mut output = [s.splat(0.0); VECTORS];
            for i in 0..width {
                let (decay, key, query) = (s.splat(decay[i]), s.splat(key[i]), s.splat(query[i]));
                for v in 0..VECTORS {
                    let cell = &mut strip[i][offset + v * S::LANES..];
                    if (v * S::LANES).is_multiple_of(16) {
                        s.prefetch(cell.as_ptr().wrapping_add(next_strip).cast());
                    }
                    let updated = s.fma(s.load(cell), decay, s.mul(key, delta[v]));
                    s.store(updated, cell);
                    output[v] = s.fma(updated, query, output[v]);
                }
            }
            for v in 0..VECTORS {
                s.store_up_to(output[v], &mut value[width.min(first + v * S::LANES)..]);
            }
        }
    }
}
