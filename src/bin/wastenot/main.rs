//! The command line. Results go to stdout; progress and statistics go to stderr.

mod bench;
mod chat;
mod compare;
mod convert;
mod describe;
mod eval;
mod layout;
mod locate;
mod printer;
mod progress;
mod prompt;
mod pull;
mod report;
mod resources;
mod run;
mod sampling;
mod storing;
mod synth;

use std::io;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs Mixture-of-Experts models far larger than RAM.
#[derive(Parser)]
#[command(version, after_help = "Example:\n  wastenot run demo \"What is the capital of Italy?\"")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Arguments),
    Chat(chat::Arguments),
    Eval(eval::Arguments),
    Compare(compare::Arguments),
    Bench(bench::Arguments),
    Plan(describe::PlanArguments),
    Info(describe::InfoArguments),
    Pull(pull::Arguments),
    Convert(convert::Arguments),
    Synth(synth::Arguments),
    Layout(layout::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(arguments) => run::run(arguments),
        Command::Chat(arguments) => chat::run(arguments),
        Command::Eval(arguments) => eval::run(arguments),
        Command::Compare(arguments) => compare::run(arguments),
        Command::Bench(arguments) => bench::run(arguments),
        Command::Plan(arguments) => describe::plan(arguments),
        Command::Info(arguments) => describe::info(arguments),
        Command::Pull(arguments) => pull::run(arguments),
        Command::Convert(arguments) => convert::run(arguments),
        Command::Synth(arguments) => synth::run(arguments),
        Command::Layout(arguments) => layout::run(arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read the output has all that they wanted.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            report::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
