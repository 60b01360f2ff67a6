//! Times one job through the Rust API, for `tools/time_interfaces.py`, and prints the seconds as JSON.

use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use serde_json::{Map, json};
use wastenot::text::{Conversation, Message, Part};
use wastenot::{Generation, Model, Options, Sampling};

#[derive(Parser)]
struct Arguments {
    model: PathBuf,
    /// Where the state is saved
    state: PathBuf,
    #[arg(long)]
    file: PathBuf,
    #[arg(long)]
    image: Option<PathBuf>,
    /// Tokens to draw. With 0, the text is only tokenized
    #[arg(short)]
    n: usize,
    #[arg(long)]
    ctx: usize,
    #[arg(long)]
    budget: u64,
    #[arg(long)]
    exact: bool,
}

fn main() -> Result<()> {
    let Arguments { model, state, file, image, n, ctx, budget, exact } = Arguments::parse();
    let (text, image) = (fs::read_to_string(file)?, image.map(fs::read).transpose()?);
    let (mut results, mut started) = (Map::new(), Instant::now());
    let mut lap = |name: &str| {
        results.insert(name.into(), json!(started.elapsed().as_secs_f64()));
        started = Instant::now();
    };

    let images = Options::default().images.filter(|_| image.is_some());
    let options = Options { context: ctx, budget_bytes: Some(budget), exact, images, ..Options::default() };
    let mut model = Model::open(model, &options)?;
    lap("open");
    let prompter = model.prompter().clone();
    let (input, parser) = if let Some(image) = image {
        let mut question = Message::user(text);
        question.content.insert(0, Part::image(""));
        let conversation = Conversation::new([question]);
        (prompter.render(&conversation, &[image.into()])?, prompter.format()?.reply_parser(&conversation))
    } else {
        (prompter.raw(&text, &[])?, prompter.format()?.raw_parser())
    };
    lap("tokenize");
    if n > 0 {
        let generation =
            Generation { sampling: Sampling::GREEDY, max_tokens: n, ..Generation::for_model(&model) };
        model.stream(input, parser, &generation, |_| ControlFlow::Continue(()))?;
        lap("generate");
        model.save_state(0, &state, &[])?;
        lap("save");
        model.load_state(0, &state)?;
        lap("load");
    }
    println!("{}", json!(results));
    Ok(())
}
