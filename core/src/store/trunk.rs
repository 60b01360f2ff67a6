//! The strips of the trunk and the tower. Some have a slot of their own; the rest stream through a ring.
//!
//! The order of use is known, so both kinds are read ahead. Nothing here remembers where the pass is: each
//! request says so, and a jump, an error or a cancellation needs no repair.

use core::ops::Range;

use super::slots::Slots;
use crate::arena::Arena;
use crate::host::{RecordId, Storage, Urgency};
use crate::layout::{Content, Layout, Outline};
use crate::{Error, Options, Plan, Usage};

/// How far ahead of their first use the resident strips are read.
const FIRST_USE_READ_AHEAD: usize = 32;

/// Visits each strip in record order, with whether it is the tower's and the size of its slot.
pub(crate) fn strip_sizes(layout: &Layout, options: &Options, mut visit: impl FnMut(bool, usize)) {
    let trunk_end = layout.outline().trunk_records.end;
    layout.trunk_pieces(&mut |piece| {
        if let Content::Strip(_) = piece.content {
            visit(piece.record.0 >= trunk_end, piece.bytes.next_multiple_of(options.read_align));
        }
    });
}

#[derive(Clone, Copy, Default)]
struct Strip {
    bytes: usize,
    home: Option<usize>,
    /// The streamed strips before this one.
    turn: usize,
}

pub(super) struct Trunk<'m> {
    first_record: u32,
    strips: &'m mut [Strip],
    /// The streamed strips by turn: the trunk's, then the tower's.
    streamed: &'m mut [u32],
    trunk_strips: usize,
    trunk_turns: usize,
    ring: Range<usize>,
}

impl<'m> Trunk<'m> {
    pub fn carve_tables(arena: &mut Arena<'m>, outline: &Outline) -> Self {
        let (first_record, trunk_strips) = (outline.trunk_records.start, outline.trunk_records.len());
        let all = trunk_strips + outline.tower_records.len();
        let (strips, streamed) = (arena.table(all, Strip::default), arena.table(all, || 0));
        Self { first_record, strips, streamed, trunk_strips, trunk_turns: 0, ring: 0..0 }
    }

    /// Spreads the streamed strips evenly, so that the disk has work while the resident ones compute.
    pub fn carve_slots(
        &mut self,
        arena: &mut Arena<'m>,
        slots: &mut Slots<'m>,
        plan: &Plan,
        usage: &mut Usage,
    ) {
        let (mut total, mut largest) = (0, 0);
        strip_sizes(&plan.layout, &plan.options, |in_tower, bytes| {
            total += if in_tower { 0 } else { bytes as u128 };
            largest = largest.max(bytes);
        });
        let (mut index, mut turn, mut seen, mut kept) = (0, 0, 0, 0);
        strip_sizes(&plan.layout, &plan.options, |in_tower, bytes| {
            seen += bytes as u128;
            let stays =
                !in_tower && (kept + bytes as u128) * total <= seen * u128::from(plan.sizes.trunk_allowance);
            let home = stays.then(|| slots.add(arena, 1, bytes, &mut usage.trunk).start);
            if let Some(strip) = self.strips.get_mut(index) {
                (*strip, self.streamed[turn]) = (Strip { bytes, home, turn }, index as u32);
            }
            if stays {
                kept += bytes as u128;
            } else {
                turn += 1;
            }
            if !in_tower {
                self.trunk_turns = turn;
            }
            index += 1;
        });
        usage.streamed_trunk = (total - kept) as u64;
        self.streamed = core::mem::take(&mut self.streamed).get_mut(..turn).unwrap_or_default();
        self.ring = slots.add(arena, plan.sizes.ring_slots, largest, &mut usage.ring);
    }

    /// Whether no token has to read any of the trunk.
    pub fn is_resident(&self) -> bool {
        self.trunk_turns == 0
    }

    /// Waits for the first of `records`, and returns those that are in memory from it on.
    pub fn acquire(
        &self,
        slots: &mut Slots<'m>,
        storage: &mut dyn Storage<'m>,
        records: Range<u32>,
    ) -> Result<Range<u32>, Error> {
        let first = (records.start - self.first_record) as usize;
        loop {
            slots.collect(storage)?;
            self.load_resident(slots, storage, first..self.trunk_strips.min(first + FIRST_USE_READ_AHEAD));
            self.fill_ring(slots, storage, first);
            match records.clone().take_while(|&record| slots.get(RecordId(record)).is_some()).last() {
                Some(last) => return Ok(records.start..last + 1),
                None => slots.wait(storage)?,
            }
        }
    }

    pub fn preload(&self, slots: &mut Slots<'m>, storage: &mut dyn Storage<'m>) -> Result<(), Error> {
        (0..self.trunk_strips).try_for_each(|index| {
            self.load_resident(slots, storage, index..index + 1);
            slots.wait_down_to(storage, FIRST_USE_READ_AHEAD)
        })
    }

    fn load_resident(&self, slots: &mut Slots<'m>, storage: &mut dyn Storage<'m>, strips: Range<usize>) {
        for index in strips {
            let (record, strip) = (RecordId(self.first_record + index as u32), self.strips[index]);
            if let Some(home) = strip.home.filter(|_| !slots.has(record)) {
                slots.load(storage, home, record, strip.bytes, Urgency::Ahead);
            }
        }
    }

    /// Requests the next streamed strips from `first` on. The trunk's wrap around, into the next token.
    fn fill_ring(&self, slots: &mut Slots<'m>, storage: &mut dyn Storage<'m>, first: usize) {
        let turn = self.strips[first].turn;
        let cycle = if first < self.trunk_strips { 0..self.trunk_turns } else { turn..self.streamed.len() };
        let window = self.ring.len().min(cycle.len());
        let is_due = |record: RecordId| {
            let held = self.strips[(record.0 - self.first_record) as usize].turn;
            cycle.contains(&held) && (held + cycle.len() - turn) % cycle.len() < window
        };
        for due in (turn..cycle.end).chain(cycle.clone()).take(window) {
            let index = self.streamed[due];
            let record = RecordId(self.first_record + index);
            if !slots.has(record) {
                let spare = slots.idle(self.ring.clone()).find(|(_, held)| !held.is_some_and(is_due));
                let Some((slot, _)) = spare else { return };
                slots.load(storage, slot, record, self.strips[index as usize].bytes, Urgency::Ahead);
            }
        }
    }
}
