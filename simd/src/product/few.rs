//! Matrix-vector: the weights stream from memory once, and each block is used as it is decoded.

use super::Job;
use super::span::SpanProduct;
use crate::PANEL_ROWS;
use crate::isa::Simd;

/// How far ahead to fetch. Chosen with the `matvec` benchmark on Zen 5.
const PREFETCH_BYTES: usize = 4096;

/// A panel is `PARTS` vectors, and the inputs have `R` planes in all.
#[inline(always)]
pub(super) fn run<S: Simd, K: SpanProduct, const PARTS: usize, const R: usize>(s: S, job: &mut Job<'_>) {
    s.enter(
        #[inline(always)]
        || {
            let shape = job.matrix.shape;
            let mut planes = [&[][..]; R];
            job.gather(0, &mut planes);
            for row in job.rows.clone().step_by(PANEL_ROWS) {
                let panel = job.lane(row);
                s.prefetch(job.matrix.bytes.as_ptr().wrapping_add(shape.row_scales_offset() + 4 * row));
                let mut totals = [[[s.splat(0.0); 1]; R]; PARTS];
                for span in 0..shape.spans() {
                    let ahead = panel.as_ptr().wrapping_add(span * K::GEOMETRY.span_bytes + PREFETCH_BYTES);
                    let mut inputs = planes;
                    for input in &mut inputs {
                        *input = K::input(input, span);
                    }
                    for part in 0..PARTS {
                        let lines = (K::GEOMETRY.span_bytes / 64).div_ceil(PARTS);
                        for line in 0..lines {
                            s.prefetch(ahead.wrapping_add(64 * (part * lines + line)));
                        }
                        K::add(
                            s,
                            [K::weights::<S>(&panel[4 * part * S::LANES..], span)],
                            inputs,
                            &mut totals[part],
                        );
                    }
                }
                for part in 0..PARTS {
                    job.finish(
                        s,
                        row + part * S::LANES,
                        0..job.out.rows(),
                        #[inline(always)]
                        |r| totals[part][r][0],
                    );
                }
            }
        },
    );
}
