//! Runs one engine once, and reads its rates from what it prints.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::cases::{Memory, Setting};

/// WASTE's `test_forward` reads no more ids. It prefills at most 64 at a time, so a longer prompt is no faster.
const WASTE_LONGEST_PROMPT: usize = 512;
/// WASTE takes seconds for what takes us milliseconds, and its steps hardly vary.
const WASTE_DECODED: usize = 16;

/// Tokens a second.
#[derive(Clone, Copy)]
pub struct Rates {
    pub prefill: f64,
    pub decode: f64,
}

pub enum Program {
    /// Our binary, with further arguments.
    Wastenot(PathBuf, Vec<String>),
    /// The folder of `waste` and `test_forward`.
    Waste(PathBuf),
    /// `llama-bench`.
    Llama(PathBuf),
}

pub struct Engine {
    pub label: String,
    pub program: Program,
    pub model: PathBuf,
}

pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(
        output.status.success(),
        "{:?} failed: {}",
        command.get_program(),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

fn json_of(command: &mut Command) -> Result<Value> {
    Ok(serde_json::from_str(&output_of(command)?)?)
}

fn number(json: &Value, key: &str) -> Result<f64> {
    json[key].as_f64().with_context(|| format!("no `{key}` in {json}"))
}

impl Engine {
    /// `None` if the engine cannot run in that memory.
    pub fn measure(&self, setting: Setting, threads: usize) -> Result<Option<Rates>> {
        let (prompt, decoded, threads) =
            (setting.prompt.to_string(), setting.decoded.to_string(), threads.to_string());
        match &self.program {
            Program::Wastenot(binary, arguments) => {
                let mut command = Command::new(binary);
                command.arg("bench").arg(&self.model).args(arguments);
                command.args(["--json", "--prompt", &prompt, "-n", &decoded, "--threads", &threads]);
                match setting.memory {
                    Memory::All => &mut command,
                    Memory::Budget(bytes) => command.args(["--budget", &bytes.to_string()]),
                    Memory::Slots(slots) => command.args(["--slots", &slots.to_string()]),
                };
                let json = json_of(&mut command)?;
                eprintln!("{json}");
                Ok(Some(Rates {
                    prefill: number(&json, "prefill_tok_per_s")?,
                    decode: number(&json, "tok_per_s")?,
                }))
            }
            Program::Waste(folder) => self.measure_waste(folder, setting, &threads),
            Program::Llama(binary) => {
                // Its decoding starts from an empty context, which favours it.
                let arguments = ["-o", "json", "-r", "1", "-p", &prompt, "-n", &decoded, "-t", &threads];
                let json = json_of(Command::new(binary).arg("-m").arg(&self.model).args(arguments))?;
                Ok(Some(Rates { prefill: number(&json[0], "avg_ts")?, decode: number(&json[1], "avg_ts")? }))
            }
        }
    }

    fn measure_waste(&self, folder: &Path, setting: Setting, threads: &str) -> Result<Option<Rates>> {
        let manifest: Value = serde_json::from_slice(&std::fs::read(self.model.join("manifest.json"))?)?;
        let banks = manifest["layers"].as_object().context("WASTE's manifest has no layers")?;
        let bank = banks.values().next().context("WASTE's manifest has no banks")?;
        let cache_bytes = match setting.memory {
            Memory::All => number(bank, "bytes")? * banks.len() as f64,
            Memory::Slots(slots) => number(bank, "bytes")? / number(bank, "experts")? * slots as f64,
            Memory::Budget(bytes) => {
                let plan =
                    json_of(Command::new(folder.join("waste")).arg("plan").arg(&self.model).arg("--json"))?;
                if (bytes as f64) < number(&plan, "floor_bytes")? {
                    return Ok(None);
                }
                bytes as f64 - number(&plan, "floor_bytes")? + number(&plan, "min_expert_cache")?
            }
        };
        let ids: Vec<_> = (1..=setting.prompt.min(WASTE_LONGEST_PROMPT))
            .map(|index| (index * 7919 % 160_000).to_string())
            .collect();
        let mut command = Command::new(folder.join("test_forward"));
        command.arg(&self.model).args([&ids.join(","), "/dev/null", &WASTE_DECODED.to_string()]);
        command.env("WASTE_CACHE_MB", (cache_bytes / f64::from(1 << 20)).ceil().to_string());
        let output = output_of(command.env("WASTE_THREADS", threads))?;

        // "prefill 64 tok in 9.87s (…", then "  [  0]  12345  (0.31s, …" for each step.
        let seconds =
            |line: &str, before: &str| line.split_once(before)?.1.split_once('s')?.0.parse::<f64>().ok();
        let prefill =
            output.lines().filter(|line| line.starts_with("prefill")).find_map(|line| seconds(line, " in "));
        let steps: Vec<f64> = output
            .lines()
            .filter(|line| line.starts_with("  ["))
            .filter_map(|line| seconds(line, "("))
            .collect();
        let prefill = prefill
            .filter(|_| steps.len() == WASTE_DECODED)
            .with_context(|| format!("WASTE printed {output}"))?;
        Ok(Some(Rates {
            prefill: ids.len() as f64 / prefill,
            decode: steps.len() as f64 / steps.iter().sum::<f64>(),
        }))
    }
}
