//! Turns a published checkpoint into a container, one record at a time, with nothing staged.

pub(crate) mod fill;
pub(crate) mod names;
mod published;
pub(crate) mod records;
mod settings;
mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use thiserror::Error;
use wastenot_core::layout::{Codecs, Content, Float, Layout, Piece};
use wastenot_simd::{Codec, Isa};

use crate::checkpoint::{self, Checkpoint, CheckpointError};
use crate::config::{self, ConfigError, ModelConfig};
use crate::container::{self, ContainerError, Damage, Description, Drive, Job, OnProgress, Outcome};
use crate::machine;
use crate::source::Source;
use fill::Recipe;
use names::Origin;
use published::Published;
pub use records::disk_bytes;
pub use settings::{Bits, Settings};
use settings::{KINDS, codecs_from};
pub use stored::StoredModel;

/// Why a model could not be put into a container, or found in one.
#[derive(Debug, Error)]
#[allow(missing_docs)] // The messages describe the variants and their fields.
pub enum ConvertError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    #[error(transparent)]
    Container(#[from] ContainerError),
    #[error("this build cannot run the model in {folder}: {problem}")]
    UnknownModel { folder: PathBuf, problem: String },
}

/// A checkpoint whose config, shards and tensors have all been found fit, and the container that it will give.
pub struct Conversion<'s> {
    checkpoint: Checkpoint<'s>,
    model: StoredModel,
    job: Job,
    drives: Vec<Drive>,
}

impl<'s> Conversion<'s> {
    /// Checks all that can be checked without the weights, and writes nothing.
    ///
    /// The container gets `config.json`, and those of `side_files` that the source has.
    pub fn prepare(
        source: &'s dyn Source,
        settings: &Settings,
        side_files: &[&str],
    ) -> Result<Self, ConvertError> {
        let text = checkpoint::read_file(source, config::FILE_NAME)?;
        let text = text.ok_or_else(|| checkpoint::missing_file(source, config::FILE_NAME))?;
        let config = ModelConfig::parse(&text)?;
        let checkpoint = Checkpoint::open(source)?;
        let native = native_codecs(&checkpoint, &config)?;
        let model = StoredModel { layout: settings.layout(&config, native), config };
        let description = Description {
            model: model.to_json(),
            settings: settings.to_json(),
            source_identity: checkpoint.identity().map_err(CheckpointError::from)?,
            source_location: source.location(),
            source_stamp: checkpoint.stamp(),
        };
        let mut side_files =
            read_side_files(source, side_files.iter().copied().filter(|&name| name != config::FILE_NAME))?;
        side_files.insert(config::FILE_NAME.into(), text);
        let job = Job { description, records: records::stored_records(&model.layout, None), side_files };
        Ok(Self { checkpoint, model, job, drives: settings.drives.clone() })
    }

    /// The model as it will be stored.
    pub fn model(&self) -> &StoredModel {
        &self.model
    }

    /// The names of the published tensors that the container has no use for, in order.
    pub fn ignored_tensors(&self) -> Vec<String> {
        let mut names: BTreeSet<&str> = self.checkpoint.names().collect();
        self.model.layout.pieces(&mut |piece| {
            for name in Origin::of(&piece, &self.model.config)
                .iter()
                .flat_map(|origin| published::spellings(&origin.name))
            {
                names.remove(name.as_str());
            }
        });
        names.into_iter().map(str::to_owned).collect()
    }

    /// A bound on the memory that each thread of [`Conversion::write`] takes.
    pub fn thread_bytes(&self) -> u64 {
        Recipe::new(&self.checkpoint, &self.model, Isa::SCALAR).thread_bytes() as u64
    }

    /// Writes the container, or what earlier runs left of it. It takes fewer `threads` if memory is short.
    pub fn write(
        &self,
        out: &Path,
        threads: usize,
        isa: Isa,
        progress: OnProgress,
    ) -> Result<Outcome, ConvertError> {
        let recipe = Recipe::new(&self.checkpoint, &self.model, isa);
        container::write(
            out,
            &self.job,
            &self.drives,
            affordable(threads, &recipe),
            || recipe.new_fill(),
            progress,
        )
    }
}

/// [`Conversion::prepare`], then [`Conversion::write`].
pub fn convert(
    source: &dyn Source,
    out: &Path,
    settings: &Settings,
    side_files: &[&str],
    threads: usize,
    isa: Isa,
    progress: OnProgress,
) -> Result<Outcome, ConvertError> {
    Conversion::prepare(source, settings, side_files)?.write(out, threads, isa, progress)
}

/// Rebuilds what is damaged in a converted container, and returns what that was.
///
/// Any copy of the checkpoint will do as `source`, since a record is only written if it has its old checksum.
pub fn repair(
    source: &dyn Source,
    folder: &Path,
    threads: usize,
    isa: Isa,
    progress: OnProgress,
) -> Result<Vec<Damage>, ConvertError> {
    let summary = container::describe(folder)?;
    let model = StoredModel::described(&summary.description, folder)?;
    let checkpoint = Checkpoint::open(source)?;
    native_codecs(&checkpoint, &model.config)?;
    let side_files = read_side_files(source, summary.side_files.iter().map(String::as_str))?;
    let job = Job {
        description: summary.description,
        records: records::stored_records(&model.layout, None),
        side_files,
    };
    let recipe = Recipe::new(&checkpoint, &model, isa);
    container::repair(folder, &job, affordable(threads, &recipe), || recipe.new_fill(), progress)
}

fn affordable(threads: usize, recipe: &Recipe) -> usize {
    let fitting = |available_bytes: u64| available_bytes / 2 / recipe.thread_bytes() as u64;
    machine::available_memory().map_or(threads, |bytes| fitting(bytes).min(threads as u64) as usize)
}

fn read_side_files<'a>(
    source: &dyn Source,
    names: impl Iterator<Item = &'a str>,
) -> Result<BTreeMap<String, Vec<u8>>, CheckpointError> {
    let mut files = BTreeMap::new();
    for name in names {
        files.extend(checkpoint::read_file(source, name)?.map(|contents| (name.to_owned(), contents)));
    }
    Ok(files)
}

/// Checks the name, type and shape of every tensor that the model needs.
fn native_codecs(checkpoint: &Checkpoint, model: &ModelConfig) -> Result<Codecs, CheckpointError> {
    survey(model, |_, origin| Ok(Published::find(checkpoint, origin)?.native_codec()))
}

/// Lets `native_codec` check every tensor that the model needs, and returns the codecs that lose nothing.
pub(crate) fn survey<E>(
    model: &ModelConfig,
    native_codec: impl Fn(&Piece, Origin) -> Result<Codec, E>,
) -> Result<Codecs, E> {
    // In this layout each kind of matrix has a codec that no other has, which tells the kind of a strip.
    let labels: [Codec; KINDS] = std::array::from_fn(|kind| Codec::ALL[kind]);
    let labelled =
        Layout { config: model.config, codecs: codecs_from(labels, Float::F32), strip_bytes: usize::MAX };
    let (mut found, mut embeddings) = ([None; KINDS], Float::F32);
    let mut outcome = Ok(());
    labelled.pieces(&mut |piece| {
        if outcome.is_ok()
            && let Some(origin) = Origin::of(&piece, model)
        {
            outcome = native_codec(&piece, origin).map(|codec| match piece.content {
                Content::Strip(strip) => {
                    let kind = labels.iter().take_while(|&&label| label != strip.shape.codec).count();
                    found[kind] = Some(match (found[kind].unwrap_or(codec), codec) {
                        (others, _) if others == codec => codec,
                        (Codec::Grouped4 | Codec::Grouped8, Codec::Grouped4 | Codec::Grouped8) => {
                            Codec::Grouped8
                        }
                        _ => Codec::F32,
                    });
                }
                Content::Embeddings { .. } if codec == Codec::Bf16 => embeddings = Float::Bf16,
                _ => {}
            });
        }
    });
    outcome?;
    Ok(codecs_from(found.map(|codec| codec.unwrap_or(Codec::Bf16)), embeddings))
}
