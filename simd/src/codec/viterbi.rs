//! The trellis encoder: Viterbi's search, with an independent path in every lane.
//!
//! A state is a path's last six bits, the newest lowest. States `p` and `p + 32` lead to `2p` and `2p + 1`.

use super::encode::Block;
use super::integer::plane;
use super::trellis::{MEMORY, Trellis};
use super::{BLOCK_COLUMNS, PANEL_ROWS, PLANE_BYTES};
use crate::isa::Simd;

const STATES: usize = 1 << MEMORY;
/// Blocks searched together. Each segment starts where the last one ended, which costs a few blocks' gain.
const SEGMENT_BLOCKS: usize = 512;

/// What the way back needs to know of one block.
#[derive(Clone, Copy)]
struct Step<S: Simd> {
    /// Bit `p` of word `u` is set if state `2p + u` is best reached from `p + 32`.
    came_from_upper: [S::I32; 2],
    /// Byte `c` is the raw bits of the nearest level in subset `c`.
    nearest: S::I32,
}

/// Encodes `blocks`, in units of the levels, into `out`, which is zeroed and starts with the lead-in.
#[inline(always)]
pub(super) fn encode<S: Simd, const BITS: usize>(s: S, blocks: &[Block], out: &mut [u8]) {
    let zero = s.splat_int(0);
    let mut steps = [Step::<S> { came_from_upper: [zero; 2], nearest: zero }; SEGMENT_BLOCKS];
    for (index, segment) in blocks.chunks(SEGMENT_BLOCKS).enumerate() {
        for lane in (0..PANEL_ROWS).step_by(S::LANES) {
            let out = &mut out[index * SEGMENT_BLOCKS * BITS * PLANE_BYTES + 4 * lane..];
            for column in 0..BLOCK_COLUMNS {
                let bit = (8 * (column % 4) + column / 4) as u32;
                let mut start = zero;
                for earlier in 0..MEMORY {
                    let u = s.mask(s.shift_right(plane(s, out, earlier * BITS), bit), 1);
                    start = s.xor(s.shift_left(start, 1), u);
                }
                let steps = &mut steps[..segment.len()];
                let end = search::<S, BITS>(s, start, segment, column * PANEL_ROWS + lane, steps);
                trace_back::<S, BITS>(s, end, steps, bit, &mut out[MEMORY * BITS * PLANE_BYTES..]);
            }
            for block in 0..segment.len() {
                let subsets = Trellis::<BITS>::subsets(s, out, block);
                for parity in 0..2 {
                    flip(s, out, (MEMORY + block) * BITS + 1 + parity, subsets[parity]);
                }
            }
        }
    }
}

#[inline(always)]
fn flip<S: Simd>(s: S, bytes: &mut [u8], index: usize, bits: S::I32) {
    s.store_bytes(s.xor(plane(s, bytes, index), bits), &mut bytes[index * PLANE_BYTES..]);
}

/// The squared distance from `x` to each subset, and [`Step::nearest`].
#[inline(always)]
fn distances<S: Simd, const BITS: usize>(s: S, x: S::F32) -> ([S::F32; 4], S::I32) {
    let levels = Trellis::<BITS>::LEVELS;
    let (mut squares, mut nearest) = ([x; 4], s.splat_int(0));
    for subset in 0..4 {
        let (mut level, mut raw) = (s.splat(f32::from(levels[subset])), s.splat(0.0));
        for candidate in 1..levels.len() / 4 {
            let (lower, upper) = (levels[4 * candidate - 4 + subset], levels[4 * candidate + subset]);
            let midpoint = s.splat(f32::from(lower + upper) / 2.0);
            level = s.if_less(midpoint, x, s.splat(f32::from(upper)), level);
            raw = s.if_less(midpoint, x, s.with_bits(s.splat_int((candidate << (8 * subset)) as u32)), raw);
        }
        squares[subset] = s.mul(s.sub(x, level), s.sub(x, level));
        nearest = s.xor(nearest, s.bits_of(raw));
    }
    (squares, nearest)
}

/// Fills `steps` for the weights at `position` of each block, and returns the best final state.
#[inline(always)]
fn search<S: Simd, const BITS: usize>(
    s: S,
    start: S::I32,
    blocks: &[Block],
    position: usize,
    steps: &mut [Step<S>],
) -> S::I32 {
    let (mut old, mut new) = ([s.splat(0.0); STATES], [s.splat(0.0); STATES]);
    let (mut costs, mut next) = (&mut old, &mut new);
    for state in 0..STATES {
        costs[state] = s.mul(s.abs(s.sub(s.convert(start), s.splat(state as f32))), s.splat(1e30));
    }
    for (block, step) in blocks.iter().zip(steps) {
        s.prefetch(block[position..].as_ptr().wrapping_add(4 * block.len()).cast());
        let (squares, nearest) = distances::<S, BITS>(s, s.load(&block[position..]));
        let mut came_from_upper = [s.splat_int(0); 2];
        // Unrolled, so that every subset is a constant and its distance stays in a register.
        crate::isa::unroll!(for quarter in [7, 6, 5, 4, 3, 2, 1, 0] {
            crate::isa::unroll!(for within in [3, 2, 1, 0] {
                let p = 4 * quarter + within;
                let subset = 2 * (p & 1) + (((p >> 1) ^ (p >> 3)) & 1);
                for u in 0..2 {
                    let lower = s.add(costs[p], squares[subset ^ (2 * u)]);
                    let upper = s.add(costs[p + STATES / 2], squares[subset ^ (2 * u) ^ 2]);
                    next[2 * p + u] = s.min(upper, lower);
                    let bit = s.if_less(upper, lower, s.with_bits(s.splat_int(1 << p)), s.splat(0.0));
                    came_from_upper[u] = s.xor(came_from_upper[u], s.bits_of(bit));
                }
            });
        });
        *step = Step { came_from_upper, nearest };
        core::mem::swap(&mut costs, &mut next);
    }
    let (mut least, mut best) = (costs[0], s.splat(0.0));
    for state in 1..STATES {
        best = s.if_less(costs[state], least, s.with_bits(s.splat_int(state as u32)), best);
        least = s.min(costs[state], least);
    }
    s.bits_of(best)
}

/// Writes the bits of the path that ends in `state` into position `bit` of each block.
#[inline(always)]
fn trace_back<S: Simd, const BITS: usize>(
    s: S,
    mut state: S::I32,
    steps: &[Step<S>],
    bit: u32,
    out: &mut [u8],
) {
    for (block, step) in steps.iter().enumerate().rev() {
        let (u, p) = (s.mask(state, 1), s.shift_right(state, 1));
        let [if_zero, if_one] = step.came_from_upper;
        let difference = s.and(s.shift_right_each(s.xor(if_zero, if_one), p), u);
        let oldest = s.xor(s.mask(s.shift_right_each(if_zero, p), 1), difference);
        let c1 = s.xor(s.xor(u, oldest), s.mask(p, 1));
        let c0 = s.mask(s.xor(s.shift_right(p, 1), s.shift_right(p, 3)), 1);
        let raw = s.shift_right_each(step.nearest, s.xor(s.shift_left(c1, 4), s.shift_left(c0, 3)));

        flip(s, out, block * BITS, s.shift_left(u, bit));
        flip(s, out, block * BITS + 1 + bit as usize % 2, s.shift_left(s.mask(raw, 3), (bit & !1) ^ 2));
        if BITS == 4 {
            flip(s, out, block * BITS + 3, s.shift_left(s.mask(s.shift_right(raw, 2), 1), bit));
        }
        state = s.xor(p, s.shift_left(oldest, 5));
    }
}
