//! Products with codebook matrices. Decoding is most of the work, so one loop serves any number of inputs:
//! it decodes a span of a tile's rows into L1, where every input meets it.

use super::Job;
use super::span::SpanProduct;
use crate::codec::codebook::{Code, Level, Summed};
use crate::codec::{PLANE_BYTES, lane_offset};
use crate::isa::{Simd, dispatch};
use crate::{Isa, PANEL_ROWS, Precision};

/// Input planes that share one decoding: a multiple of every tile height and number of planes.
const BLOCK_PLANES: usize = 96;

/// A span of two panels.
#[repr(align(64))]
struct Staged([u8; 2 * Summed::BYTES]);

pub(super) fn run(isa: Isa, code: Code, job: &mut Job<'_>) {
    dispatch!(isa, |s| choose_tile(s, code, job));
}

#[inline(always)]
fn choose_tile<S: Simd>(s: S, code: Code, job: &mut Job<'_>) {
    if const { S::LANES == 16 } {
        run_on::<S, 2, 8>(s, code, job);
    } else if const { S::LANES == 8 } {
        run_on::<S, 2, 4>(s, code, job);
    } else if const { S::LANES == 4 } {
        run_on::<S, 4, 4>(s, code, job);
    } else {
        run_on::<S, 1, 1>(s, code, job);
    }
}

/// A tile is `V` vectors of rows by at most `R` input planes.
#[inline(always)]
fn run_on<S: Simd, const V: usize, const R: usize>(s: S, code: Code, job: &mut Job<'_>) {
    let (shape, bytes, each) = (job.matrix.shape, job.matrix.bytes, job.inputs.form.planes);
    let levels = if each == Precision::Exact as usize { code.levels() } else { each };
    let (span_bytes, tile_panels) = (code.geometry().span_bytes, (V * S::LANES).div_ceil(PANEL_ROWS));
    let staged_at = |v: usize| lane_offset(v * S::LANES, Summed::BYTES);
    let Staged(staged) = &mut Staged([0; _]);
    let (mut totals, mut planes) = ([[s.splat(0.0); V]; BLOCK_PLANES], [&[][..]; BLOCK_PLANES]);

    for first in (0..job.out.rows()).step_by(BLOCK_PLANES / each) {
        let inputs = first..job.out.rows().min(first + BLOCK_PLANES / each);
        let (planes, totals) = (&mut planes[..inputs.len() * each], &mut totals[..inputs.len() * each]);
        job.gather(first, planes);
        for row in job.rows.clone().step_by(V * S::LANES) {
            // A tile may hang over the last panel, and then repeats its last rows.
            let rows: [usize; V] =
                core::array::from_fn(|v| (row + v * S::LANES).min(shape.panels() * PANEL_ROWS - S::LANES));
            let lanes = rows.map(|row| &bytes[code.books_bytes() + shape.lane_offset(row)..]);
            let mut ahead = lanes[0].as_ptr().wrapping_add(tile_panels * shape.panel_bytes());
            totals.fill([s.splat(0.0); V]);
            for level in (0..levels).rev().map(|level| Level::of(code, bytes, level)) {
                for v in 0..V {
                    let scales = s.with_bits(s.load_bytes(&bytes[shape.row_scales_offset() + 4 * rows[v]..]));
                    let scales = s.bits_of(s.mul(scales, s.splat(level.step)));
                    s.store_bytes(scales, &mut staged[staged_at(v) + Summed::SCALES_AT..]);
                }
                for span in 0..shape.spans() {
                    for v in 0..V {
                        for _ in 0..span_bytes * S::LANES / PANEL_ROWS / PLANE_BYTES {
                            s.prefetch(ahead);
                            ahead = ahead.wrapping_add(PLANE_BYTES);
                        }
                        level.decode(s, &lanes[v][span * span_bytes..], &mut staged[staged_at(v)..]);
                    }
                    let weights = core::array::from_fn(|v| &staged[staged_at(v)..]);
                    let mut done = tiles::<S, V, R>(s, weights, span, planes, totals);
                    if R > 4 {
                        done += tiles::<S, V, 4>(s, weights, span, &planes[done..], &mut totals[done..]);
                    }
                    if R > 1 {
                        tiles::<S, V, 1>(s, weights, span, &planes[done..], &mut totals[done..]);
                    }
                }
            }
            job.finish(s, row, inputs.clone(), totals);
        }
    }
}

/// Adds a span to as many whole tiles of `R` planes as there are, and returns the planes done.
#[inline(always)]
fn tiles<S: Simd, const V: usize, const R: usize>(
    s: S,
    lanes: [&[u8]; V],
    span: usize,
    planes: &[&[u8]],
    totals: &mut [[S::F32; V]],
) -> usize {
    for (planes, totals) in planes.as_chunks::<R>().0.iter().zip(totals.as_chunks_mut().0) {
        // In a function of its own, a tile has all the registers.
        s.enter(
            #[inline(always)]
            || {
                let weights = core::array::from_fn(|v| Summed::weights::<S>(lanes[v], 0));
                let inputs: [_; R] = core::array::from_fn(|r| Summed::input(planes[r], span));
                Summed::add(s, weights, inputs, totals, || ());
            },
        );
    }
    planes.len() / R * R
}
