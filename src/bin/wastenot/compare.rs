//! `compare`: a model's logits against those that another implementation recorded.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;
use wastenot::{Logits, log_sum_exp};

use crate::eval::each_position;
use crate::open;
use crate::report;
use crate::resources::Resources;

/// Compare a model's logits with a recording from tools/record_logits.py
#[derive(Args)]
#[command(after_help = "Example:\n  wastenot compare demo recorded.safetensors")]
pub struct Arguments {
    /// A container's folder, or a model's name
    model: String,
    /// A safetensors file with `tokens` (I32) and `logits` (F32, a row for each token)
    recording: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    resources: Resources,
}

fn words<'a>(tensors: &SafeTensors<'a>, name: &str, dtype: Dtype) -> Result<&'a [[u8; 4]]> {
    let tensor = tensors.tensor(name).with_context(|| format!("the recording has no `{name}`"))?;
    ensure!(tensor.dtype() == dtype, "the recording's `{name}` is {}, not {dtype}", tensor.dtype());
    Ok(tensor.data().as_chunks().0)
}

fn likeliest(logits: &[f32]) -> Option<usize> {
    (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]))
}

pub fn run(arguments: Arguments) -> Result<()> {
    let named = || arguments.recording.display().to_string();
    let file = std::fs::read(&arguments.recording).with_context(named)?;
    let tensors = SafeTensors::deserialize(&file).context("not a safetensors file").with_context(named)?;
    let tokens: Vec<_> =
        words(&tensors, "tokens", Dtype::I32)?.iter().map(|&word| u32::from_le_bytes(word)).collect();
    let (recorded, positions) = (words(&tensors, "logits", Dtype::F32)?, tokens.len());

    let mut options = arguments.resources.options()?;
    options.context = arguments.resources.ctx.unwrap_or(positions.max(1));
    options.reserved_bytes = file.len() as u64;
    let mut model = open::model(&arguments.model, &options)?;
    let vocabulary = model.vocabulary();
    ensure!(
        recorded.len() == positions * vocabulary,
        "the recording does not have {vocabulary} logits for each token"
    );

    let (mut largest, mut error_squares, mut squares, mut divergence, mut agreements) =
        (0f64, 0.0, 0.0, 0.0, 0);
    each_position(&mut model, &tokens.into(), Logits::All, false, |position, ours| {
        let theirs: Vec<_> = recorded[position * vocabulary..][..vocabulary]
            .iter()
            .map(|&word| f32::from_le_bytes(word))
            .collect();
        ensure!(
            theirs.iter().all(|logit| logit.is_finite()),
            "the recording's logits are not finite at position {position}"
        );
        let (our_total, their_total) = (log_sum_exp(ours), log_sum_exp(&theirs));
        for (ours, theirs) in ours.iter().zip(&theirs).map(|(&a, &b)| (f64::from(a), f64::from(b))) {
            largest = largest.max((ours - theirs).abs());
            error_squares += (ours - theirs).powi(2);
            squares += theirs * theirs;
            divergence += (theirs - their_total).exp() * ((theirs - their_total) - (ours - our_total));
        }
        agreements += usize::from(likeliest(ours) == likeliest(&theirs));
        Ok(())
    })?;

    let relative = (error_squares / squares).sqrt();
    let (divergence, agreement) = (divergence / positions as f64, agreements as f64 / positions as f64);
    let json = json!({
        "positions": positions, "max_abs_error": largest, "relative_l2_error": relative,
        "kl": divergence, "top1_agreement": agreement,
    });
    report::print(
        arguments.json,
        json,
        &[
            ("positions", positions.to_string()),
            ("largest error", format!("{largest:.2e}")),
            ("relative L2 error", format!("{relative:.2e}")),
            ("mean KL from the recording", format!("{divergence:.4e}")),
            ("same likeliest token", format!("{:.1}%", 100.0 * agreement)),
        ],
    )
}
