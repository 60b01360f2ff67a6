//! What a manifest says of its model.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wastenot_core::layout::{Float, Layout};
use wastenot_simd::Codec;

use super::ConvertError;
use super::records::record_bytes;
use super::settings::{KIND_NAMES, KINDS, codecs_by_kind, codecs_from};
use crate::config::ModelConfig;
use crate::container::{Container, Description};

/// Rises whenever the same layout would give other records.
const LAYOUT_VERSION: u32 = 1;

/// The model in a container.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredModel {
    /// Its config.
    pub config: ModelConfig,
    /// What each of its records holds.
    pub layout: Layout,
}

#[derive(Serialize, Deserialize)]
struct Text {
    layout_version: u32,
    codecs: BTreeMap<String, String>,
    f32_embeddings: bool,
    strip_bytes: usize,
    config: Value,
}

fn codec_name(codec: Codec) -> &'static str {
    match codec {
        Codec::Trellis3 => "trellis3",
        Codec::Trellis4 => "trellis4",
        Codec::Int8 => "int8",
        Codec::Grouped8 => "grouped8",
        Codec::Mxfp4 => "mxfp4",
        Codec::Bf16 => "bf16",
        Codec::F32 => "f32",
        Codec::Grouped4 => "grouped4",
        Codec::Codebook(_) => "codebook",
    }
}

fn unknown(folder: &Path, problem: impl Into<String>) -> ConvertError {
    ConvertError::UnknownModel { folder: folder.to_owned(), problem: problem.into() }
}

impl StoredModel {
    /// Reads the model from an open container, and sees that the records have the lengths that it implies.
    pub fn of(container: &Container) -> Result<Self, ConvertError> {
        let model = Self::described(container.description(), container.folder())?;
        if !container.record_bytes().eq(record_bytes(&model.layout)) {
            return Err(unknown(container.folder(), "its records do not fit its config"));
        }
        Ok(model)
    }

    /// Reads the model from the description of the container in `folder`, which may be unfinished or damaged.
    pub fn described(description: &Description, folder: &Path) -> Result<Self, ConvertError> {
        let text =
            Text::deserialize(&description.model).map_err(|error| unknown(folder, error.to_string()))?;
        if text.layout_version != LAYOUT_VERSION {
            return Err(unknown(
                folder,
                format!("its layout has version {}, not {LAYOUT_VERSION}", text.layout_version),
            ));
        }
        let mut codecs = [Codec::F32; KINDS];
        for (codec, kind) in codecs.iter_mut().zip(KIND_NAMES) {
            let name = text.codecs.get(kind).map_or("", String::as_str);
            let known = Codec::ALL.into_iter().find(|&codec| codec_name(codec) == name);
            *codec = known.ok_or_else(|| unknown(folder, format!("the codec of its {kind} is {name:?}")))?;
        }
        let codecs = codecs_from(codecs, if text.f32_embeddings { Float::F32 } else { Float::Bf16 });
        let config = ModelConfig::from_json(text.config)?;
        Ok(Self { layout: Layout { config: config.config, codecs, strip_bytes: text.strip_bytes }, config })
    }

    pub(crate) fn to_json(&self) -> Value {
        let codecs = KIND_NAMES.into_iter().zip(codecs_by_kind(self.layout.codecs));
        json!(Text {
            layout_version: LAYOUT_VERSION,
            codecs: codecs.map(|(kind, codec)| (kind.into(), codec_name(codec).into())).collect(),
            f32_embeddings: self.layout.codecs.embeddings == Float::F32,
            strip_bytes: self.layout.strip_bytes,
            config: self.config.json().clone(),
        })
    }
}
