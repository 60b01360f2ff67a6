//! The dimensions of the Kimi models, for planning and timing before any download.

use serde_json::{Value, json};

pub(super) fn json(name: &str) -> Option<Value> {
    match name {
        "kimi-linear" => Some(kimi_linear()),
        "k3" => Some(k3()),
        _ => None,
    }
}

/// Every fourth layer, and the last, has full attention.
fn kda_layers(layers: usize) -> Vec<usize> {
    (1..layers).filter(|number| number % 4 != 0).collect()
}

fn with(mut object: Value, more: Value) -> Value {
    for (key, value) in more.as_object().into_iter().flatten() {
        object[key] = value.clone();
    }
    object
}

fn token_ids() -> Value {
    json!({ "bos_token_id": 163584, "eos_token_id": 163586, "pad_token_id": 163839 })
}

fn decoder(own: Value) -> Value {
    let shared = json!({
        "model_type": "kimi_linear", "vocab_size": 163840, "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-5, "first_k_dense_replace": 1, "mla_use_nope": true,
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    });
    with(with(shared, token_ids()), own)
}

fn kimi_linear() -> Value {
    decoder(json!({
        "num_hidden_layers": 27, "hidden_size": 2304, "intermediate_size": 9216, "hidden_act": "silu",
        "num_attention_heads": 32,
        "linear_attn_config": {
            "kda_layers": kda_layers(27), "num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4,
        },
        "num_experts": 256, "num_experts_per_token": 8, "moe_intermediate_size": 1024,
        "num_shared_experts": 1, "routed_scaling_factor": 2.446,
    }))
}

fn k3() -> Value {
    let decoder = decoder(json!({
        "num_hidden_layers": 93, "hidden_size": 7168, "intermediate_size": 33792, "attn_res_block_size": 12,
        "hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0,
        "num_attention_heads": 96, "q_lora_rank": 1536, "mla_use_output_gate": true,
        "linear_attn_config": {
            "kda_layers": kda_layers(93), "num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0, "use_full_rank_gate": true,
        },
        "num_experts": 896, "num_experts_per_token": 16, "moe_intermediate_size": 3072,
        "num_shared_experts": 2, "routed_scaling_factor": 1.0,
        "routed_expert_hidden_size": 3584, "latent_moe_use_norm": true,
        "quantization_config": { "format": "mxfp4-pack-quantized" },
    }));
    let model = json!({
        "model_type": "kimi_k3", "media_placeholder_token_id": 163605, "text_config": decoder,
        "vision_config": {
            "patch_size": 14, "vt_num_hidden_layers": 27, "vt_hidden_size": 1024, "vt_intermediate_size": 4096,
            "vt_num_attention_heads": 12, "qkv_hidden_size": 1536,
            "init_pos_emb_height": 64, "init_pos_emb_width": 64, "projector_ln_eps": 1e-5,
        },
    });
    with(model, token_ids())
}
