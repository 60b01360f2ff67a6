//! Where a prompt is stopped for a snapshot. Each stop costs a pass, so there are few.

use crate::Input;

/// A snapshot must save this many positions over the one before it.
pub(super) const LEAST_GAIN: usize = 64;
/// Tools, instructions and notes come first; the last question and its notes come last.
const TURNS_AT_EACH_END: usize = 3;

/// The positions after `cached` at which a later prompt is likely to part from `input`, last first.
/// `fork` is where `input` itself parts from what has been computed before.
pub(super) fn choose(input: &Input, cached: usize, fork: Option<usize>) -> Vec<usize> {
    let turns = input.turn_ends();
    let ends = turns.iter().take(TURNS_AT_EACH_END).chain(turns.iter().rev().take(TURNS_AT_EACH_END));
    // The same prompt again must still compute its last position, for the logits.
    let mut cuts: Vec<_> = ends.copied().chain(fork).chain([input.len() - 1]).collect();
    cuts.sort_unstable();
    let mut last = cached;
    cuts.retain(|&cut| {
        let is_worthwhile = cut >= last + LEAST_GAIN && cut < input.len();
        last = if is_worthwhile { cut } else { last };
        is_worthwhile
    });
    cuts.reverse();
    cuts
}
