//! A prompt and its images, from arguments, files or a pipe.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use wastenot::text::Thinking;
use wastenot::{ImageLimits, Options, image};

/// Far more text than any context holds, and more than any photograph.
const MAX_FILE_BYTES: u64 = 256 << 20;
/// A text is held as read, decoded and rendered, and each byte may become a token of four.
const COPIES_OF_TEXT: u64 = 8;

#[derive(Args)]
pub struct TextFlags {
    /// The text, or - for standard input, which is also read if it is a pipe
    #[arg(value_name = "PROMPT")]
    prompt: Option<String>,
    /// Read the text from a file
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    file: Option<PathBuf>,
}

impl TextFlags {
    /// The text as it is, less any byte order mark.
    pub fn read(&self) -> Result<String> {
        match (self.prompt.as_deref(), &self.file) {
            (_, Some(path)) if path != Path::new("-") => read_text(path),
            (None, None) if io::stdin().is_terminal() => bail!("give a prompt, or --file, or pipe one in"),
            (Some("-") | None, _) => decode(&read_all(io::stdin())?).context("standard input"),
            (Some(text), _) => Ok(text.into()),
        }
    }

    /// The text as its writer saw it, whatever ended its lines.
    pub fn read_as_seen(&self) -> Result<String> {
        Ok(self.read()?.replace("\r\n", "\n").replace('\r', "\n"))
    }
}

#[derive(Args)]
pub struct ConversationFlags {
    /// A system message
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    /// How hard K3 thinks before it answers; the thinking goes to stderr
    #[arg(long, value_parser = ["none", "low", "high", "max"], default_value = "max")]
    effort: String,
}

impl ConversationFlags {
    pub fn thinking(&self) -> Thinking {
        if self.effort == "none" { Thinking::Off } else { Thinking::Effort(self.effort.clone()) }
    }
}

#[derive(Args)]
pub struct ImageFlags {
    /// A PNG, JPEG, WebP or GIF image to show before the text; may be given several times
    #[arg(long = "image", value_name = "FILE")]
    images: Vec<PathBuf>,
    /// Scale larger images down to about this many patches of 14 × 14 pixels
    #[arg(long, value_name = "N", default_value_t = ImageLimits::default().patches)]
    max_patches: usize,
}

impl ImageFlags {
    /// Reads the files, and makes room in `options` for them and for a text.
    pub fn read(&self, text: &str, options: &mut Options) -> Result<Vec<Arc<[u8]>>> {
        let files: Vec<Arc<[u8]>> = self.images.iter().map(|path| read_image(path)).collect::<Result<_>>()?;
        options.images =
            (!files.is_empty()).then(|| ImageLimits { patches: self.max_patches, ..ImageLimits::default() });
        let file_bytes: u64 = files.iter().map(|file| file.len() as u64).sum();
        // The plan already allows for as much text as the context holds.
        let long_text = (text.len() as u64).saturating_sub(8 * options.context as u64);
        options.reserved_bytes += file_bytes + COPIES_OF_TEXT * long_text;
        Ok(files)
    }
}

/// Token ids between spaces or commas, with or without a list's brackets.
pub fn parse_ids(text: &str) -> Result<Vec<u32>> {
    let words = text.split(|c: char| c.is_whitespace() || ",[]".contains(c)).filter(|word| !word.is_empty());
    words.map(|word| word.parse().ok().with_context(|| format!("\"{word:.40}\" is not a token id"))).collect()
}

pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    File::open(path).map_err(Into::into).and_then(read_all).with_context(|| path.display().to_string())
}

/// The header is checked here, where the file's name is still known.
fn read_image(path: &Path) -> Result<Arc<[u8]>> {
    let bytes = read_file(path)?;
    image::source_size(&bytes).with_context(|| path.display().to_string())?;
    Ok(bytes.into())
}

pub fn read_text(path: &Path) -> Result<String> {
    decode(&read_file(path)?).with_context(|| path.display().to_string())
}

fn read_all(from: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "larger than {} MiB", MAX_FILE_BYTES >> 20);
    Ok(bytes)
}

fn decode(bytes: &[u8]) -> Result<String> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!malformed, "not valid {}: save it as UTF-8", encoding.name());
    Ok(text.into_owned())
}
