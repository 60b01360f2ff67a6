//! GraniteMoE.

use wastenot_core::config::{Attention, Config, Glu, Gqa, MAX_HEAD_WIDTH, MAX_LAYERS, Moe, Routing};

use super::{ConfigError, MAX_HIDDEN, MAX_VOCABULARY, MAX_WIDTH, Section, expert_counts};

pub(super) const EXPERT_KEYS: [&str; 2] = ["num_local_experts", "num_experts_per_tok"];

pub(super) fn read(decoder: &Section) -> Result<Config, ConfigError> {
    decoder.require_default("hidden_act", "silu")?;
    let multiplier = |key| decoder.or_default(key, 1.0, Section::positive);
    let hidden = decoder.size("hidden_size", MAX_HIDDEN)?;
    let (experts, chosen) = expert_counts(decoder, EXPERT_KEYS)?;
    let width = decoder.size("intermediate_size", MAX_WIDTH)?;
    Ok(Config {
        vocabulary: decoder.size("vocab_size", MAX_VOCABULARY)?,
        hidden,
        layers: decoder.size("num_hidden_layers", MAX_LAYERS)?,
        epsilon: decoder.positive("rms_norm_eps")? as f32,
        kda: None,
        attention: Attention::Grouped(gqa(decoder, hidden)?),
        dense_layers: 0,
        dense_width: width,
        moe: Moe { experts, chosen, width, shared_width: 0, latent: None, routing: Routing::Softmax },
        glu: Glu::Silu,
        residual_block: None,
        embedding_scale: multiplier("embedding_multiplier")? as f32,
        residual_scale: multiplier("residual_multiplier")? as f32,
        logit_scale: multiplier("logits_scaling")?.recip() as f32,
        vision: None,
    })
}

fn gqa(decoder: &Section, hidden: usize) -> Result<Gqa, ConfigError> {
    decoder.require_if_given("attention_bias", false)?;
    let heads = decoder.size("num_attention_heads", MAX_WIDTH)?;
    let key_heads = decoder.optional_size("num_key_value_heads", heads)?.unwrap_or(heads);
    if !heads.is_multiple_of(key_heads) {
        return Err(decoder.refuse("num_key_value_heads", "a divisor of num_attention_heads"));
    }
    let max_width = MAX_HEAD_WIDTH.min(MAX_WIDTH / heads);
    let stated_width = decoder.optional_size("head_dim", max_width)?;
    let head_width = stated_width.unwrap_or(hidden / heads);
    if !head_width.is_multiple_of(2) || !(2..=max_width).contains(&head_width) {
        let key = stated_width.map_or("num_attention_heads", |_| "head_dim");
        return Err(decoder.refuse(key, format!("heads of an even width from 2 to {max_width}")));
    }
    // transformers hands a null on to PyTorch's attention, which then takes the usual scale.
    let scale = match decoder.is_null("attention_multiplier") {
        true => (head_width as f64).sqrt().recip(),
        false => decoder.or_default("attention_multiplier", 1.0, Section::positive)?,
    };
    Ok(Gqa { heads, key_heads, head_width, rope_theta: rope_theta(decoder)?, scale: scale as f32 })
}

/// The rotary settings may be in an object of their own, whose keys go before the decoder's.
fn rope_theta(decoder: &Section) -> Result<f64, ConfigError> {
    let object = |key| decoder.optional(key, Section::section);
    let rope = object("rope_scaling")?.or(object("rope_parameters")?).unwrap_or_else(|| decoder.clone());
    ["rope_type", "type"].iter().try_for_each(|key| rope.require_if_given(key, "default"))?;
    [&rope, decoder].iter().try_for_each(|section| section.require_if_given("partial_rotary_factor", 1))?;
    rope.optional("rope_theta", Section::positive)?.map_or_else(|| decoder.positive("rope_theta"), Ok)
}
