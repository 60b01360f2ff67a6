//! `run`: answers one prompt.

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use indicatif::ProgressBar;
use serde_json::json;
use wastenot::text::{Conversation, Event, Message, Part, ReplyParser, Thinking};
use wastenot::{Ending, Listener, Token};

use crate::prompt::{ImageFlags, TextFlags};
use crate::report::{self, hit_rate, per_second};
use crate::resources::{self, Resources};
use crate::sampling::SamplingFlags;

/// Answer one prompt
#[derive(Args)]
#[command(after_help = "Example:\n  wastenot run demo \"What is the capital of Italy?\"")]
pub struct Arguments {
    /// A container's folder, or a model's name; demo is downloaded on first use
    model: String,
    #[command(flatten)]
    text: TextFlags,
    /// A system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the text as it is, without the chat format
    #[arg(long)]
    raw: bool,
    /// How hard K3 thinks before it answers; the thinking goes to stderr
    #[arg(long, value_parser = ["none", "low", "high", "max"], default_value = "max")]
    effort: String,
    /// Show no progress, thinking or statistics
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    images: ImageFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    resources: Resources,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let (text, mut options) = (arguments.text.read_as_seen()?, arguments.resources.options()?);
    let files = arguments.images.read(&text, &mut options)?;
    ensure!(!text.is_empty() || !files.is_empty(), "the prompt is empty");
    let mut model = resources::open(&arguments.model, &options)?;
    let (prompter, generation) = (model.prompter().clone(), arguments.sampling.generation(&model)?);

    let format = prompter.format()?;
    let (input, parser) = if arguments.raw {
        (prompter.raw(&text, &files)?, format.raw_parser())
    } else {
        let mut question = Message::user(text);
        question.content.splice(..0, files.iter().map(|_| Part::image("")));
        let mut conversation =
            Conversation::new(arguments.system.map(Message::system).into_iter().chain([question]));
        conversation.thinking =
            if arguments.effort == "none" { Thinking::Off } else { Thinking::Effort(arguments.effort) };
        (prompter.render(&conversation, &files)?, format.reply_parser(&conversation))
    };

    let (prompt_len, started) = (input.len(), Instant::now());
    let mut printer = Printer {
        parser: parser.with_stop_strings(arguments.sampling.stop),
        bar: report::prompt_bar(prompt_len, arguments.quiet),
        quiet: arguments.quiet,
        thinking: false,
        first_token: None,
        tokens: 0,
        failure: None,
    };
    let ending = model.generate(input, &generation, &mut printer);
    let (prompt_ended, ended) = (printer.first_token.unwrap_or_else(Instant::now), Instant::now());
    let tokens = printer.finish()?;

    if ending? == Ending::ContextFull {
        report::note(format_args!(
            "the reply filled the context of {} tokens; --ctx raises it",
            model.context()
        ));
    }
    if !arguments.quiet {
        let seed = if generation.sampling.temperature > 0.0 {
            format!(", seed {}", generation.seed)
        } else {
            String::new()
        };
        report::note(format_args!(
            "prompt {prompt_len} tokens at {:.2}/s, reply {tokens} at {:.2}/s, {:.0}% of experts in memory, {} read{}, {}{seed}",
            per_second(prompt_len, prompt_ended - started),
            per_second(tokens.saturating_sub(1), ended - prompt_ended),
            100.0 * hit_rate(model.counters()),
            report::size(model.counters().bytes_read),
            if model.files().is_direct() { "" } else { " through the page cache" },
            model.isa().set().name(),
        ));
    }
    Ok(())
}

/// Prints a reply as it comes.
struct Printer {
    parser: ReplyParser,
    bar: ProgressBar,
    quiet: bool,
    /// Whether a line of thinking is open on stderr.
    thinking: bool,
    first_token: Option<Instant>,
    tokens: usize,
    failure: Option<io::Error>,
}

impl Printer {
    fn print(&mut self, events: Vec<Event>) -> io::Result<()> {
        let mut out = io::stdout().lock();
        for event in events {
            let is_thinking = matches!(event, Event::Reasoning(_)) && !self.quiet;
            if std::mem::replace(&mut self.thinking, is_thinking) && !is_thinking {
                report::note("\n");
            }
            match event {
                Event::Reasoning(text) if is_thinking => _ = write!(io::stderr(), "{text}"),
                Event::Content(text) => write!(out, "{text}")?,
                Event::ToolCall(call) => write!(out, "\n{}", json!(call))?,
                Event::Reasoning(_) | Event::Finished(_) => {}
            }
        }
        out.flush()
    }

    /// Ends the output, and returns the number of tokens.
    fn finish(mut self) -> io::Result<usize> {
        self.bar.finish_and_clear();
        self.failure.take().map_or(Ok(()), Err)?;
        let mut held_back = self.parser.finish();
        if self.tokens > 0 {
            held_back.push(Event::Content("\n".into()));
        }
        self.print(held_back).map(|()| self.tokens)
    }
}

impl Listener for Printer {
    fn prompt_progress(&mut self, done: usize) -> ControlFlow<()> {
        self.bar.set_position(done as u64);
        ControlFlow::Continue(())
    }

    fn token(&mut self, token: Token<'_>) -> ControlFlow<()> {
        if self.first_token.is_none() {
            self.first_token = Some(Instant::now());
            self.bar.finish_and_clear();
        }
        self.tokens += 1;
        let events = self.parser.push(token.id);
        self.failure = self.print(events).err();
        if self.failure.is_some() || self.parser.is_finished() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}
