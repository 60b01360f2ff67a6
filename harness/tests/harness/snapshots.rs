//! The logits' bits, which every platform must reproduce. Quick enough for an emulator.

use std::fmt::Write;

use wastenot_harness::Fixture;
use wastenot_harness::engine::{Converted, Recording, all_in, options};
use wastenot_io::convert::Bits;

/// For each codec and mode: the checksum of all logits, and the first three of the last position.
fn logits(fixture: Fixture) -> String {
    let (tokens, mut table) = (&fixture.golden().ids("p19.tokens")[..6], String::new());
    for bits in Bits::ALL {
        let converted = Converted::new(&fixture.path(), all_in(bits));
        for (mode, exact) in [("exact", true), ("fast", false)] {
            let logits = Recording::of(&mut converted.open_whole(options(exact)), tokens).logits;
            let crc32 = crc32fast::hash(bytemuck::cast_slice(&logits));
            let last = &logits[logits.len() - converted.layout.config.vocabulary..];
            writeln!(table, "{bits:6} {mode:5} {crc32:08x} {:9.5?}", &last[..3]).unwrap();
        }
    }
    table
}

#[test]
fn k3() {
    insta::assert_snapshot!(logits(Fixture::K3));
}

#[test]
fn kimi_linear() {
    insta::assert_snapshot!(logits(Fixture::KimiLinear));
}

#[test]
fn granite() {
    insta::assert_snapshot!(logits(Fixture::Granite));
}
