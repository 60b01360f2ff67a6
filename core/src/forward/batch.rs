//! Which rows of a pass belong to which sequence.

use core::ops::Range;

use crate::{Logits, Place, Run, Sequence};

/// The rows of a pass are those of its runs, one after another. A batch is a range of them.
pub(super) struct Batch<'a, 'm> {
    pub runs: &'a [Run<'a>],
    pub sequences: &'a mut [Sequence<'m>],
    pub rows: Range<usize>,
    /// Whether anything reads the mixer's output. If not, the mixer need only bring its state up to date.
    pub is_live: bool,
}

/// The part of a run that lies in a batch.
pub(super) struct Segment<'a, 'm> {
    pub sequence: &'a mut Sequence<'m>,
    /// Counted from the start of the batch.
    pub rows: Range<usize>,
    /// The position of the first row.
    pub position: usize,
}

/// Each run with its rows in the pass.
pub(super) fn rows_of<'a>(runs: &'a [Run<'a>]) -> impl Iterator<Item = (&'a Run<'a>, Range<usize>)> {
    runs.iter().scan(0, |next, run| {
        *next += run.tokens.len();
        Some((run, *next - run.tokens.len()..*next))
    })
}

/// The rows of the pass that want logits.
pub(super) fn wanted_rows<'a>(runs: &'a [Run<'a>]) -> impl Iterator<Item = usize> {
    rows_of(runs).flat_map(|(run, rows)| match run.logits {
        Logits::None => rows.end..rows.end,
        Logits::Last => rows.start.max(rows.end.saturating_sub(1))..rows.end,
        Logits::All => rows,
    })
}

/// Cuts `rows` into the fewest ranges of at most `most`, of about equal length.
pub(super) fn split(rows: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let len = rows.len().div_ceil(rows.len().div_ceil(most).max(1)).next_multiple_of(8).clamp(1, most);
    rows.clone().step_by(len).map(move |start| start..rows.end.min(start + len))
}

impl<'m> Batch<'_, 'm> {
    /// Where a row of the pass lies.
    pub fn place(&self, row: usize) -> Place {
        let (run, rows) =
            rows_of(self.runs).find(|(_, rows)| rows.contains(&row)).expect("the row is in a run");
        Place { sequence: run.sequence, position: self.sequences[run.sequence].len + row - rows.start }
    }

    pub fn each_segment(&mut self, mut work: impl FnMut(Segment<'_, 'm>)) {
        for (run, rows) in rows_of(self.runs) {
            let (start, end) = (rows.start.max(self.rows.start), rows.end.min(self.rows.end));
            if start < end {
                let sequence = &mut self.sequences[run.sequence];
                let position = sequence.len + start - rows.start;
                work(Segment { sequence, rows: start - self.rows.start..end - self.rows.start, position });
            }
        }
    }
}
