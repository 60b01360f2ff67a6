//! How finely each kind of matrix is stored.

use std::fmt;
use std::str::FromStr;

use serde_json::{Value, json};
use wastenot_core::layout::{Codecs, Float, Layout};
use wastenot_simd::Codec;

use crate::config::ModelConfig;
use crate::container::Drive;

/// The precision of a kind of matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bits {
    /// The 3-bit trellis code.
    Three,
    /// The 4-bit trellis code.
    Four,
    /// Rotated bytes.
    Eight,
    /// Loses nothing: MXFP4 and BF16 stay as they are, and other floats become F32.
    Native,
}

impl Bits {
    /// Every precision.
    pub const ALL: [Self; 4] = [Self::Three, Self::Four, Self::Eight, Self::Native];

    /// The name that users type.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Three => "3",
            Self::Four => "4",
            Self::Eight => "8",
            Self::Native => "native",
        }
    }

    fn codec(self, native: Codec) -> Codec {
        match self {
            Self::Three => Codec::Trellis3,
            Self::Four => Codec::Trellis4,
            Self::Eight => Codec::Int8,
            Self::Native => native,
        }
    }
}

impl fmt::Display for Bits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Bits {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bits = Self::ALL.into_iter().find(|bits| bits.name() == text);
        bits.ok_or_else(|| format!("{text:?} is not 3, 4, 8 or native"))
    }
}

/// How a model is to be stored. Routers, norms and embeddings stay as published. KDA's gates and the vision
/// tower get 8 bits, unless the trunk is native.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// Routed experts.
    pub expert_bits: Bits,
    /// Attention, shared experts, dense layers and latent projections.
    pub trunk_bits: Bits,
    /// The output head. `None` gives it the trunk's.
    pub head_bits: Option<Bits>,
    /// The size of the records that the trunk is cut into.
    pub strip_bytes: usize,
    /// Where the records go. With none, they lie in the container's own folder.
    pub drives: Vec<Drive>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            expert_bits: Bits::Three,
            trunk_bits: Bits::Four,
            head_bits: None,
            strip_bytes: Layout::DEFAULT_STRIP_BYTES,
            drives: Vec::new(),
        }
    }
}

impl Settings {
    /// Settings that lose nothing.
    pub fn native() -> Self {
        Self { expert_bits: Bits::Native, trunk_bits: Bits::Native, ..Self::default() }
    }

    /// The layout that a checkpoint gets if it is as its config announces: BF16, with or without MXFP4 experts.
    pub fn expected_layout(&self, model: &ModelConfig) -> Layout {
        let mut native = [Codec::Bf16; KINDS];
        native[0] = if model.packed_experts { Codec::Mxfp4 } else { Codec::Bf16 };
        self.layout(model, codecs_from(native, Float::Bf16))
    }

    /// `native` holds the codecs that would lose nothing.
    pub(super) fn layout(&self, model: &ModelConfig, native: Codecs) -> Layout {
        // MXFP4's groups run along the rows, so it cannot be transposed.
        let native_keys = if native.latent_keys == Codec::Mxfp4 { Codec::F32 } else { native.latent_keys };
        let codecs = Codecs {
            experts: self.expert_bits.codec(native.experts),
            trunk: self.trunk_bits.codec(native.trunk),
            latent_keys: self.trunk_bits.codec(native_keys),
            head: self.head_bits().codec(native.head),
            vision: self.fine_bits().codec(native.vision),
            gates: self.fine_bits().codec(native.gates),
            ..native
        };
        Layout { config: model.config, codecs, strip_bytes: self.strip_bytes }
    }

    fn fine_bits(&self) -> Bits {
        if self.trunk_bits == Bits::Native { Bits::Native } else { Bits::Eight }
    }

    fn head_bits(&self) -> Bits {
        self.head_bits.unwrap_or(self.trunk_bits)
    }

    /// As the manifest records them.
    pub fn to_json(&self) -> Value {
        json!({
            "expert_bits": self.expert_bits.name(),
            "trunk_bits": self.trunk_bits.name(),
            "head_bits": self.head_bits().name(),
        })
    }
}

/// The kinds of matrix that have a codec of their own.
pub(super) const KINDS: usize = 7;
pub(super) const KIND_NAMES: [&str; KINDS] =
    ["experts", "trunk", "latent_keys", "gates", "routers", "head", "vision"];

pub(super) fn codecs_from(kinds: [Codec; KINDS], embeddings: Float) -> Codecs {
    let [experts, trunk, latent_keys, gates, routers, head, vision] = kinds;
    Codecs { experts, trunk, latent_keys, gates, routers, head, vision, embeddings }
}

pub(super) fn codecs_by_kind(codecs: Codecs) -> [Codec; KINDS] {
    let Codecs { experts, trunk, latent_keys, gates, routers, head, vision, embeddings: _ } = codecs;
    [experts, trunk, latent_keys, gates, routers, head, vision]
}
