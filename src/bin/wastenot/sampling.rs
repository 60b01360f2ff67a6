//! The flags of every command that generates.

use anyhow::Result;
use clap::Args;
use wastenot::{Generation, Model, Sampling};

#[derive(Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// The most tokens in a reply [default: until it ends, or fills the context]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 always takes the likeliest token [default: the model's]
    #[arg(long, visible_alias = "temp", value_name = "T")]
    temperature: Option<f32>,
    /// Draw from the K likeliest tokens; 0 is all [default: the model's]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw from the likeliest tokens that have this share of the probability [default: the model's]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Draw from the tokens that are at least P times as likely as the likeliest
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    min_p: f32,
    /// Repeat an earlier reply [default: a fresh seed, which is reported]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the reply before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Vec<String>,
}

impl SamplingFlags {
    pub fn generation(&self, model: &Model) -> Result<Generation> {
        let defaults = Generation::for_model(model);
        let generation = Generation {
            sampling: Sampling {
                temperature: self.temperature.unwrap_or(defaults.sampling.temperature),
                top_k: self.top_k.unwrap_or(defaults.sampling.top_k),
                top_p: self.top_p.unwrap_or(defaults.sampling.top_p),
                min_p: self.min_p,
            },
            seed: self.seed.unwrap_or(defaults.seed),
            max_tokens: self.max_tokens.unwrap_or(defaults.max_tokens),
            ..defaults
        };
        generation.check()?;
        Ok(generation)
    }
}
