//! The names, shapes and types of the tensors that a config calls for, filled with random values.

use fastrand::Rng;
use half::bf16;
use safetensors::Dtype;

use super::PATCH_SIDE;
use super::shards::Stored;
use crate::config::Config;

pub fn random_tensors(config: Config, rng: Rng) -> Vec<Stored> {
    let mut builder =
        Builder { rng, is_k3: config.is_k3(), prefix: config.decoder_prefix().into(), tensors: Vec::new() };
    builder.decoder(config.decoder());
    if config.is_k3() {
        builder.prefix.clear();
        builder.vision(config.section("vision_config"));
    }
    builder.tensors
}

struct Builder {
    rng: Rng,
    is_k3: bool,
    prefix: String,
    tensors: Vec<Stored>,
}

impl Builder {
    fn decoder(&mut self, config: Config) {
        let (vocabulary, width) = (config.size("vocab_size"), config.size("hidden_size"));
        let embedding_spread = 1.0 / config.optional_number("embedding_multiplier").unwrap_or(1.0) as f32;
        self.random("model.embed_tokens.weight", Dtype::BF16, &[vocabulary, width], 0.0, embedding_spread);
        if config.flag("tie_word_embeddings") {
            // Gains around zero keep the tied head from singling out its input token.
            let spread = config.number("logits_scaling") as f32 / embedding_spread / (width as f32).sqrt();
            self.random("model.norm.weight", Dtype::BF16, &[width], 0.0, spread);
        } else {
            self.norm("model.norm", width);
            self.matrix("lm_head", &[vocabulary, width]);
        }
        self.mixing_site(config, "model.output_attn_res");
        for l in 0..config.size("num_hidden_layers") {
            self.under(&format!("model.layers.{l}"), |layer| layer.layer(config, l, width));
        }
    }

    fn layer(&mut self, config: Config, l: usize, width: usize) {
        self.norm("input_layernorm", width);
        self.norm("post_attention_layernorm", width);
        if config.is_granite() {
            return self.granite_layer(config, width);
        }
        self.mixing_site(config, "self_attention_res");
        self.mixing_site(config, "mlp_res");
        if config.uses_kda(l) {
            self.under("self_attn", |part| part.kda(config.section("linear_attn_config"), width));
        } else {
            self.under("self_attn", |part| part.mla(config, width));
        }
        if l < config.size("first_k_dense_replace") {
            self.mlp("mlp", config.size("intermediate_size"), width);
        } else {
            self.under("block_sparse_moe", |part| part.mixture(config, width));
        }
    }

    fn granite_layer(&mut self, config: Config, width: usize) {
        let [queries, keys] = ["num_attention_heads", "num_key_value_heads"]
            .map(|key| config.size(key) * config.granite_head_width());
        let (experts, inner) = (config.size("num_local_experts"), config.size("intermediate_size"));
        self.matrix("self_attn.q_proj", &[queries, width]);
        self.matrix("self_attn.k_proj", &[keys, width]);
        self.matrix("self_attn.v_proj", &[keys, width]);
        self.matrix("self_attn.o_proj", &[width, queries]);
        self.matrix("block_sparse_moe.router.layer", &[experts, width]);
        self.matrix("block_sparse_moe.input_linear", &[experts, 2 * inner, width]);
        self.matrix("block_sparse_moe.output_linear", &[experts, width, inner]);
    }

    fn mixing_site(&mut self, config: Config, site: &str) {
        if config.optional_size("attn_res_block_size").is_some() {
            self.norm(&format!("{site}_norm"), config.size("hidden_size"));
            self.matrix(&format!("{site}_proj"), &[1, config.size("hidden_size")]);
        }
    }

    fn kda(&mut self, config: Config, width: usize) {
        let [heads, d, taps] =
            ["num_heads", "head_dim", "short_conv_kernel_size"].map(|key| config.size(key));
        for name in ["q", "k", "v"] {
            self.matrix(&format!("{name}_proj"), &[heads * d, width]);
            let spread = (taps as f32).sqrt().recip();
            self.random(
                &format!("{name}_conv1d.weight"),
                self.small_dtype(),
                &[heads * d, 1, taps],
                0.0,
                spread,
            );
        }
        self.matrix("f_a_proj", &[d, width]);
        self.matrix("f_b_proj", &[heads * d, d]);
        // A negative bias makes the state remember for some tokens.
        self.random("dt_bias", Dtype::F32, &[heads * d], -2.0, 1.0);
        if self.is_k3 {
            // One value for each head, then zeros up to the head width.
            self.random("A_log", Dtype::F32, &[d.max(heads)], 0.0, 0.5);
            self.tensors.last_mut().expect("just added").bytes[heads * size_of::<f32>()..].fill(0);
        } else {
            self.random("A_log", Dtype::F32, &[1, 1, heads, 1], 0.0, 0.5);
        }
        self.matrix("b_proj", &[heads, width]);
        if config.flag("use_full_rank_gate") {
            self.matrix("g_proj", &[heads * d, width]);
        } else {
            self.matrix("g_a_proj", &[d, width]);
            self.matrix("g_b_proj", &[heads * d, d]);
        }
        // This norm magnifies errors where a query is nearly orthogonal to the keys, so its gain is low.
        self.random("o_norm.weight", self.small_dtype(), &[d], 0.5, 0.1);
        self.matrix("o_proj", &[width, heads * d]);
    }

    fn mla(&mut self, config: Config, width: usize) {
        let [heads, n, r, v, rank] =
            ["num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"]
                .map(|key| config.size(key));
        if let Some(query_rank) = config.optional_size("q_lora_rank") {
            self.matrix("q_a_proj", &[query_rank, width]);
            self.norm("q_a_layernorm", query_rank);
            self.matrix("q_b_proj", &[heads * (n + r), query_rank]);
        } else {
            self.matrix("q_proj", &[heads * (n + r), width]);
        }
        self.matrix("kv_a_proj_with_mqa", &[rank + r, width]);
        self.norm("kv_a_layernorm", rank);
        self.matrix("kv_b_proj", &[heads * (n + v), rank]);
        if config.flag("mla_use_output_gate") {
            self.matrix("g_proj", &[heads * v, width]);
        }
        self.matrix("o_proj", &[width, heads * v]);
    }

    fn mlp(&mut self, name: &str, inner: usize, width: usize) {
        self.matrix(&format!("{name}.gate_proj"), &[inner, width]);
        self.matrix(&format!("{name}.up_proj"), &[inner, width]);
        self.matrix(&format!("{name}.down_proj"), &[width, inner]);
    }

    fn mixture(&mut self, config: Config, width: usize) {
        let [experts, inner, shared] =
            ["num_experts", "moe_intermediate_size", "num_shared_experts"].map(|key| config.size(key));
        self.matrix("gate", &[experts, width]);
        self.random("gate.e_score_correction_bias", self.small_dtype(), &[experts], 0.0, 0.1);
        if shared > 0 {
            self.mlp("shared_experts", shared * inner, width);
        }
        let latent = config.optional_size("routed_expert_hidden_size");
        if let Some(latent) = latent {
            self.matrix("routed_expert_down_proj", &[latent, width]);
            self.matrix("routed_expert_up_proj", &[width, latent]);
            if config.flag("latent_moe_use_norm") {
                self.norm("routed_expert_norm", latent);
            }
        }
        let outer = latent.unwrap_or(width);
        for e in 0..experts {
            for (name, shape) in [("w1", [inner, outer]), ("w3", [inner, outer]), ("w2", [outer, inner])] {
                let name = format!("experts.{e}.{name}");
                if config.0["quantization_config"].is_null() {
                    self.matrix(&name, &shape);
                } else {
                    self.mxfp4(&name, shape);
                }
            }
        }
    }

    fn vision(&mut self, config: Config) {
        let [width, attention, inner, output] =
            ["vt_hidden_size", "qkv_hidden_size", "vt_intermediate_size", "text_hidden_size"]
                .map(|key| config.size(key));
        self.under("vision_tower.patch_embed", |embed| {
            let spread = ((3 * PATCH_SIDE * PATCH_SIDE) as f32).sqrt().recip();
            embed.random("proj.weight", Dtype::BF16, &[width, 3, PATCH_SIDE, PATCH_SIDE], 0.0, spread);
            let table = [config.size("init_pos_emb_height"), config.size("init_pos_emb_width"), width];
            embed.random("pos_emb.weight", Dtype::BF16, &table, 0.0, 0.5);
        });
        for b in 0..config.size("vt_num_hidden_layers") {
            self.under(&format!("vision_tower.encoder.blocks.{b}"), |block| {
                block.norm("norm0", width);
                block.matrix("wqkv", &[3 * attention, width]);
                block.matrix("wo", &[width, attention]);
                block.norm("norm1", width);
                block.matrix("mlp.fc0", &[inner, width]);
                block.matrix("mlp.fc1", &[width, inner]);
            });
        }
        self.norm("vision_tower.encoder.final_layernorm", width);
        self.matrix("mm_projector.proj.0", &[4 * width, 4 * width]);
        self.matrix("mm_projector.proj.2", &[output, 4 * width]);
        self.norm("mm_projector.post_norm", output);
    }

    fn under(&mut self, name: &str, build: impl FnOnce(&mut Self)) {
        let outer = self.prefix.len();
        self.prefix += &format!("{name}.");
        build(self);
        self.prefix.truncate(outer);
    }

    /// The type of convolutions, KDA's norm and the router's bias.
    fn small_dtype(&self) -> Dtype {
        if self.is_k3 { Dtype::F32 } else { Dtype::BF16 }
    }

    fn norm(&mut self, name: &str, width: usize) {
        self.random(&format!("{name}.weight"), Dtype::BF16, &[width], 1.0, 0.2);
    }

    /// A matrix, or a stack of them, that keeps the size of its input.
    fn matrix(&mut self, name: &str, shape: &[usize]) {
        let spread = (shape[shape.len() - 1] as f32).sqrt().recip();
        self.random(&format!("{name}.weight"), Dtype::BF16, shape, 0.0, spread);
    }

    /// Like [`Self::matrix`], with every code and three scales in use.
    fn mxfp4(&mut self, name: &str, [rows, columns]: [usize; 2]) {
        const CODE_RMS: f32 = 2.93;
        let largest = (127.5 - (CODE_RMS * (columns as f32).sqrt()).log2()).round() as u8;
        let codes = (0..rows * columns / 2).map(|_| self.rng.u8(..)).collect();
        let scales = (0..rows * columns / 32).map(|_| largest - self.rng.u8(..3)).collect();
        self.push(&format!("{name}.weight_packed"), Dtype::U8, &[rows, columns / 2], codes);
        self.push(&format!("{name}.weight_scale"), Dtype::U8, &[rows, columns / 32], scales);
    }

    /// Bell-shaped values with the standard deviation `spread`, none more than three of it from `mean`.
    fn random(&mut self, name: &str, dtype: Dtype, shape: &[usize], mean: f32, spread: f32) {
        let mut bytes = Vec::new();
        for _ in 0..shape.iter().product::<usize>() {
            let value = mean + spread * (2.0 * (self.rng.f32() + self.rng.f32() + self.rng.f32()) - 3.0);
            match dtype {
                Dtype::F32 => bytes.extend(value.to_le_bytes()),
                _ => bytes.extend(bf16::from_f32(value).to_le_bytes()),
            }
        }
        self.push(name, dtype, shape, bytes);
    }

    fn push(&mut self, name: &str, dtype: Dtype, shape: &[usize], bytes: Vec<u8>) {
        self.tensors.push(Stored {
            name: format!("{}{name}", self.prefix),
            dtype,
            shape: shape.into(),
            bytes,
        });
    }
}
