//! The hot list: which experts were in use, so that a later process can start with them in memory.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};
use wastenot_io::file;

use super::Model;
use crate::Error;

/// More than an expert's entry ever takes, and than all the rest of the file.
const ENTRY_BYTES: u64 = 128;

#[derive(Deserialize, Serialize)]
struct HotList {
    fingerprint: u64,
    /// Each expert's place among all, and its share of recent tokens, hottest first.
    experts: Vec<(usize, f32)>,
}

impl Model {
    /// Writes which experts recent tokens have used.
    pub fn save_hot_experts(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let shares = self.runner.engine().expert_shares();
        let mut experts: Vec<_> = shares.enumerate().filter(|&(_, share)| share > 0.0).collect();
        experts.sort_by(|a, b| b.1.total_cmp(&a.1));
        let list = HotList { fingerprint: self.files.fingerprint(), experts };
        Ok(file::replace(path, &serde_json::to_vec(&list).map_err(std::io::Error::from)?)?)
    }

    /// Reads the experts of such a file into the slots that are still unused. No logit changes.
    ///
    /// A file that is damaged, or is another model's, gives [`Error::Invalid`].
    pub fn load_hot_experts(&mut self, path: impl AsRef<Path>) -> Result<(), Error> {
        let experts = self.stored.layout.expert_records().len();
        let text = BufReader::new(File::open(path)?.take((experts as u64 + 1) * ENTRY_BYTES));
        let list: HotList = serde_json::from_reader(text)
            .map_err(|error| Error::Invalid(format!("the hot list is damaged: {error}")))?;
        // Rounding can take an average a little past 1.
        let fits = |&(expert, share): &(usize, f32)| expert < experts && (0.0..2.0).contains(&share);
        if list.fingerprint != self.files.fingerprint() || !list.experts.iter().all(fits) {
            return Err(Error::Invalid("the hot list is not this model's".into()));
        }
        self.runner.warm(&list.experts).map_err(|error| self.explain(error))
    }
}
