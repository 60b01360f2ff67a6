//! Tells checkpoints of the same shape apart without reading a terabyte.

use std::collections::BTreeMap;
use std::io;

use super::{Checkpoint, Fetcher, SMALL_READ_THREADS, Span};
use crate::container::Stamp;
use crate::parallel;

/// Shared among the tensors by their size, so a checkpoint up to this size is read whole.
const SAMPLE_BYTES: u128 = 128 << 20;
const MIN_SAMPLE_BYTES: usize = 4096;
/// Of tensors whose names differ only in their numbers. Only routed experts are that many.
const MAX_SAMPLES_OF_A_KIND: usize = 1024;

impl Checkpoint<'_> {
    /// What tells an edit that the samples of [`Self::identity`] pass over.
    pub(crate) fn stamp(&self) -> Stamp {
        if self.source.is_pinned() {
            return Stamp::Needless;
        }
        let files = self.index.iter().chain(&self.shards);
        let lines = files.map(|file| Some(format!("{} {}\n", file.name, file.stamp.as_ref()?)));
        let text: Option<String> = lines.collect();
        text.map_or(Stamp::Unknown, |text| Stamp::Files(crc32fast::hash(text.as_bytes())))
    }

    /// The location of a pinned source, or else a checksum of a piece from the middle of each tensor.
    ///
    /// The checksum does not depend on where the checkpoint lies or on how it is sharded.
    pub(crate) fn identity(&self) -> io::Result<String> {
        if self.source.is_pinned() {
            return Ok(self.source.location());
        }
        let mut kinds = BTreeMap::<String, Vec<&str>>::new();
        for name in self.names() {
            kinds.entry(name.replace(|c: char| c.is_ascii_digit(), "")).or_default().push(name);
        }
        let total_bytes: u128 = self.tensors.values().map(|tensor| tensor.span.bytes as u128).sum();
        let sample = |name: &&str| {
            let span = self.tensors[*name].span;
            let share_bytes = (span.bytes as u128 * SAMPLE_BYTES / total_bytes.max(1)) as usize;
            let bytes = share_bytes.max(MIN_SAMPLE_BYTES).min(span.bytes);
            span.part((span.bytes - bytes) / 2, bytes)
        };
        let mut samples = Vec::new();
        for names in kinds.values_mut() {
            names.sort_unstable();
            // The three matrices of an expert are of one kind, and the step must not meet only one of them.
            let step = names.len().div_ceil(MAX_SAMPLES_OF_A_KIND);
            let step = (step..).find(|step| step % 3 != 0).unwrap_or(step);
            samples.extend(names.iter().step_by(step).map(sample));
        }
        let checksums = parallel::try_map(&samples, SMALL_READ_THREADS, || {
            let mut fetcher = Fetcher::default();
            io::Result::Ok(move |&span: &Span| {
                fetcher.fetch(self, vec![span])?;
                Ok(crc32fast::hash(fetcher.get(span)).to_le_bytes())
            })
        })?;
        Ok(format!("{total_bytes} bytes, sampled as {:08x}", crc32fast::hash(checksums.as_flattened())))
    }
}
