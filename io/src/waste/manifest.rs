//! `manifest.json`, as far as it is read.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use wastenot_core::config::Config;
use wastenot_simd::Code;
use wastenot_simd::repack::RUN;

use super::{damaged, malformed};
use crate::checkpoint::{self, Folder, parse_json};
use crate::container::{ContainerError, Fault};
use crate::convert::ConvertError;

pub(super) const MANIFEST: &str = "manifest.json";
const VERSION: u64 = 0;

#[derive(Deserialize)]
pub(super) struct Manifest {
    pub tensor_prefix: Option<String>,
    pub config: Map<String, Value>,
    #[serde(default)]
    pub expert_quant: ExpertQuant,
    /// By the number of the layer.
    pub layers: BTreeMap<usize, BankEntry>,
    pub trunk: Vec<TensorEntry>,
    #[serde(skip)]
    pub path: PathBuf,
    #[serde(skip)]
    pub crc32: u32,
}

#[derive(Deserialize)]
#[serde(default)]
pub(super) struct ExpertQuant {
    stages: u8,
    pub entries: usize,
    vec_dim: usize,
    index_bits: u8,
}

impl Default for ExpertQuant {
    fn default() -> Self {
        Self { stages: 3, entries: 256, vec_dim: RUN, index_bits: 8 }
    }
}

#[derive(Deserialize)]
pub(super) struct BankEntry {
    pub file: String,
    pub experts: usize,
    pub bytes: u64,
    pub codebook_base: u16,
}

#[derive(Deserialize)]
pub(super) struct TensorEntry {
    pub name: String,
    pub fmt: u8,
    pub off: u64,
    pub shape: Vec<usize>,
    pub bytes: u64,
    pub group: Option<usize>,
    pub scale_off: Option<u64>,
}

pub(super) fn parse<T: DeserializeOwned>(text: &[u8], path: &Path) -> Result<T, ConvertError> {
    parse_json(text).map_err(|error| malformed(path, error))
}

impl Manifest {
    pub(super) fn load(source: &Folder, folder: &Path) -> Result<Self, ConvertError> {
        #[derive(Deserialize)]
        struct Versioned {
            format_version: u64,
        }
        let path = folder.join(MANIFEST);
        let text = checkpoint::read_file(source, MANIFEST)?.ok_or_else(|| damaged(&path, Fault::Missing))?;
        match parse::<Versioned>(&text, &path)?.format_version {
            VERSION => Ok(Self { crc32: crc32fast::hash(&text), path: path.clone(), ..parse(&text, &path)? }),
            found => Err(ContainerError::Version { path, found, known: VERSION }.into()),
        }
    }

    /// How the experts are coded.
    pub(super) fn code(&self, config: &Config) -> Result<Code, ConvertError> {
        const MAX_STAGES: u8 = Code::MAX_STAGES as u8;
        if !config.moe.width.is_multiple_of(RUN) || !config.expert_io_width().is_multiple_of(RUN) {
            return Err(malformed(&self.path, format!("the widths of an expert are not multiples of {RUN}")));
        }
        match self.expert_quant {
            ExpertQuant {
                stages: stages @ 1..=MAX_STAGES,
                entries: 1..=256,
                vec_dim: RUN,
                index_bits: 8,
            } => Ok(Code::Bytes(stages)),
            ExpertQuant { stages: 4, entries: 64, vec_dim: RUN, index_bits: 6 } => Ok(Code::Packed),
            ExpertQuant { stages, entries, vec_dim, index_bits } => Err(malformed(
                &self.path,
                format!(
                    "no expert_quant has stages {stages}, entries {entries}, vec_dim {vec_dim} and index_bits {index_bits}"
                ),
            )),
        }
    }
}
