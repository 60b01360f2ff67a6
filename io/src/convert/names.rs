//! Where a checkpoint keeps each tensor that a layout asks for, and in what shape.

use wastenot_core::config::Attention;
use wastenot_core::layout::{Content, Part, Piece, Tensor};

use crate::config::{Family, ModelConfig};

/// What the names in K3's decoder start with.
pub(crate) const K3_PREFIX: &str = "language_model.";
const EMBEDDINGS: &str = "model.embed_tokens.weight";

/// The part of a checkpoint that a name is counted from.
enum Scope {
    Decoder,
    Layer,
    Mixer,
    Mixture,
    Expert,
    Root,
    VisionBlock,
}

fn table(part: Part, model: &ModelConfig) -> (Scope, &'static str) {
    use Scope::*;
    let granite = model.family == Family::GraniteMoe;
    match part {
        Part::Head if model.tied_head => (Decoder, EMBEDDINGS),
        Part::Head => (Decoder, "lm_head.weight"),
        Part::OutputNorm => (Decoder, "model.norm.weight"),
        Part::OutputMixNorm => (Decoder, "model.output_attn_res_norm.weight"),
        Part::OutputMixProbe => (Decoder, "model.output_attn_res_proj.weight"),

        Part::MixerNorm => (Layer, "input_layernorm.weight"),
        Part::MixerMixNorm => (Layer, "self_attention_res_norm.weight"),
        Part::MixerMixProbe => (Layer, "self_attention_res_proj.weight"),
        Part::FeedForwardNorm => (Layer, "post_attention_layernorm.weight"),
        Part::FeedForwardMixNorm => (Layer, "mlp_res_norm.weight"),
        Part::FeedForwardMixProbe => (Layer, "mlp_res_proj.weight"),
        Part::DenseGate => (Layer, "mlp.gate_proj.weight"),
        Part::DenseUp => (Layer, "mlp.up_proj.weight"),
        Part::DenseDown => (Layer, "mlp.down_proj.weight"),

        Part::Query => (Mixer, "q_proj.weight"),
        Part::Key => (Mixer, "k_proj.weight"),
        Part::Value => (Mixer, "v_proj.weight"),
        Part::OutputGate => (Mixer, "g_proj.weight"),
        Part::Output => (Mixer, "o_proj.weight"),
        Part::QueryTaps => (Mixer, "q_conv1d.weight"),
        Part::KeyTaps => (Mixer, "k_conv1d.weight"),
        Part::ValueTaps => (Mixer, "v_conv1d.weight"),
        Part::DecayDown => (Mixer, "f_a_proj.weight"),
        Part::DecayUp => (Mixer, "f_b_proj.weight"),
        Part::DecayBias => (Mixer, "dt_bias"),
        Part::DecayLogRate => (Mixer, "A_log"),
        Part::Strength => (Mixer, "b_proj.weight"),
        Part::OutputGateDown => (Mixer, "g_a_proj.weight"),
        Part::OutputGateUp => (Mixer, "g_b_proj.weight"),
        Part::HeadNorm => (Mixer, "o_norm.weight"),
        Part::QueryDown => (Mixer, "q_a_proj.weight"),
        Part::QueryNorm => (Mixer, "q_a_layernorm.weight"),
        Part::QueryUp => (Mixer, "q_b_proj.weight"),
        Part::LatentDown => (Mixer, "kv_a_proj_with_mqa.weight"),
        Part::LatentNorm => (Mixer, "kv_a_layernorm.weight"),
        Part::LatentKeys | Part::LatentValues => (Mixer, "kv_b_proj.weight"),

        Part::Router if granite => (Mixture, "router.layer.weight"),
        Part::ExpertGate | Part::ExpertUp if granite => (Mixture, "input_linear.weight"),
        Part::ExpertDown if granite => (Mixture, "output_linear.weight"),
        Part::Router => (Mixture, "gate.weight"),
        Part::RouterBias => (Mixture, "gate.e_score_correction_bias"),
        Part::SharedGate => (Mixture, "shared_experts.gate_proj.weight"),
        Part::SharedUp => (Mixture, "shared_experts.up_proj.weight"),
        Part::SharedDown => (Mixture, "shared_experts.down_proj.weight"),
        Part::RoutedDown => (Mixture, "routed_expert_down_proj.weight"),
        Part::RoutedNorm => (Mixture, "routed_expert_norm.weight"),
        Part::RoutedUp => (Mixture, "routed_expert_up_proj.weight"),
        Part::ExpertGate => (Expert, "w1.weight"),
        Part::ExpertUp => (Expert, "w3.weight"),
        Part::ExpertDown => (Expert, "w2.weight"),

        Part::PatchEmbedding => (Root, "vision_tower.patch_embed.proj.weight"),
        Part::PatchPositions => (Root, "vision_tower.patch_embed.pos_emb.weight"),
        Part::VisionAttentionNorm => (VisionBlock, "norm0.weight"),
        Part::VisionQueryKeyValue => (VisionBlock, "wqkv.weight"),
        Part::VisionOutput => (VisionBlock, "wo.weight"),
        Part::VisionMlpNorm => (VisionBlock, "norm1.weight"),
        Part::VisionUp => (VisionBlock, "mlp.fc0.weight"),
        Part::VisionDown => (VisionBlock, "mlp.fc1.weight"),
        Part::VisionOutputNorm => (Root, "vision_tower.encoder.final_layernorm.weight"),
        Part::ProjectorIn => (Root, "mm_projector.proj.0.weight"),
        Part::ProjectorOut => (Root, "mm_projector.proj.2.weight"),
        Part::ProjectorNorm => (Root, "mm_projector.post_norm.weight"),
    }
}

fn decoder_prefix(model: &ModelConfig) -> &'static str {
    if model.family == Family::KimiK3 { K3_PREFIX } else { "" }
}

fn name(Tensor { part, layer, expert }: Tensor, model: &ModelConfig) -> String {
    let ((scope, name), prefix) = (table(part, model), decoder_prefix(model));
    match scope {
        Scope::Decoder => format!("{prefix}{name}"),
        Scope::Layer => format!("{prefix}model.layers.{layer}.{name}"),
        Scope::Mixer => format!("{prefix}model.layers.{layer}.self_attn.{name}"),
        Scope::Mixture => format!("{prefix}model.layers.{layer}.block_sparse_moe.{name}"),
        Scope::Expert => format!("{prefix}model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}"),
        Scope::Root => name.to_owned(),
        Scope::VisionBlock => format!("vision_tower.encoder.blocks.{layer}.{name}"),
    }
}

/// A published tensor, seen as rows of `columns` numbers, and the place of a piece's matrix in it.
pub(crate) struct Origin {
    pub name: String,
    pub shape: Vec<usize>,
    /// Whether it may also be a flat list with unused entries at its end.
    pub may_be_padded: bool,
    pub columns: usize,
    /// Where the first block starts.
    pub first_row: usize,
    /// The rows from one block to the next.
    pub block_stride: usize,
}

impl Origin {
    fn new(name: String, shape: Vec<usize>, columns: usize) -> Self {
        Self { name, shape, may_be_padded: false, columns, first_row: 0, block_stride: 0 }
    }

    /// `None` for rotation factors, which are ours.
    pub(crate) fn of(piece: &Piece, model: &ModelConfig) -> Option<Self> {
        match piece.content {
            Content::Factors(_) => None,
            Content::Embeddings { .. } => Some(Self::of_embeddings(model)),
            Content::Vector(tensor) => Some(Self::of_vector(tensor, piece.bytes / size_of::<f32>(), model)),
            Content::Strip(strip) => {
                Some(Self::of_matrix(strip.tensor, strip.block_rows, strip.shape.columns, model))
            }
        }
    }

    fn of_embeddings(model: &ModelConfig) -> Self {
        let (rows, columns) = (model.config.vocabulary, model.config.hidden);
        Self::new(format!("{}{EMBEDDINGS}", decoder_prefix(model)), vec![rows, columns], columns)
    }

    /// One row of `len` numbers.
    pub(super) fn of_vector(tensor: Tensor, len: usize, model: &ModelConfig) -> Self {
        let shape = match (tensor.part, &model.config.kda, &model.config.vision) {
            (Part::MixerMixProbe | Part::FeedForwardMixProbe | Part::OutputMixProbe, ..) => vec![1, len],
            (Part::QueryTaps | Part::KeyTaps | Part::ValueTaps, Some(kda), _) => {
                vec![len / kda.taps, 1, kda.taps]
            }
            (Part::DecayLogRate, ..) => vec![1, 1, len, 1],
            (Part::PatchPositions, _, Some(vision)) => {
                vec![vision.position_grid.0, vision.position_grid.1, vision.hidden]
            }
            _ => vec![len],
        };
        Self {
            may_be_padded: tensor.part == Part::DecayLogRate,
            ..Self::new(name(tensor, model), shape, len)
        }
    }

    pub(super) fn of_matrix(tensor: Tensor, rows: usize, columns: usize, model: &ModelConfig) -> Self {
        let plain = Self::new(name(tensor, model), vec![rows, columns], columns);
        // Granite keeps all of a layer's experts in two tensors, with each gate above its up matrix.
        let stacked = |matrices: usize, at: usize, plain| Self {
            shape: vec![model.config.moe.experts, matrices * rows, columns],
            first_row: (tensor.expert * matrices + at) * rows,
            ..plain
        };
        match (tensor.part, model.family, &model.config.attention) {
            (Part::ExpertGate, Family::GraniteMoe, _) => stacked(2, 0, plain),
            (Part::ExpertUp, Family::GraniteMoe, _) => stacked(2, 1, plain),
            (Part::ExpertDown, Family::GraniteMoe, _) => stacked(1, 0, plain),
            (Part::LatentKeys | Part::LatentValues, _, Attention::Latent(mla)) => {
                let block_stride = mla.key_width + mla.value_width;
                let first_row = if tensor.part == Part::LatentKeys { 0 } else { mla.key_width };
                let shape = vec![mla.heads * block_stride, mla.latent_width];
                Self { shape, columns: mla.latent_width, first_row, block_stride, ..plain }
            }
            (Part::PatchEmbedding, ..) => {
                let side = (columns / 3).isqrt();
                Self { shape: vec![rows, 3, side, side], ..plain }
            }
            _ => plain,
        }
    }
}
