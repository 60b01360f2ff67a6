//! What the user sees besides a model's text: notes, statistics and tables.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use indicatif::HumanBytes;
use serde_json::Value;
use wastenot::Counters;

/// A line on stderr. If that is closed, there is nobody left to tell.
pub fn note(line: impl Display) {
    _ = writeln!(io::stderr(), "{line}");
}

/// Prints `json` if it is asked for, and otherwise the rows as a table.
pub fn print(as_json: bool, json: Value, rows: &[(&str, String)]) -> Result<()> {
    let mut out = io::stdout().lock();
    if as_json {
        writeln!(out, "{json}")?;
    } else {
        let width = rows.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
        rows.iter().try_for_each(|(label, value)| writeln!(out, "{label:width$}  {value}"))?;
    }
    Ok(out.flush()?)
}

pub fn size(bytes: u64) -> String {
    HumanBytes(bytes).to_string()
}

pub fn per_second(count: usize, time: Duration) -> f64 {
    if count == 0 { 0.0 } else { count as f64 / time.as_secs_f64() }
}

/// The share of experts that were still in memory when they were chosen.
pub fn hit_rate(counters: Counters) -> f64 {
    counters.expert_hits as f64 / (counters.expert_hits + counters.expert_misses).max(1) as f64
}
