//! WASTE takes all its flags on every command, so its users' scripts pass one set of them everywhere. Those
//! that a command has no use for are accepted here too, and named as ignored.

use clap::{Arg, ArgAction, ArgMatches, Command};

use crate::report;

const COMMANDS: [&str; 8] = ["run", "chat", "eval", "tokenize", "detokenize", "bench", "plan", "info"];
/// These ask for what always holds: checksums are verified, and a run never writes to a container's files.
const ALWAYS_MET: [&str; 2] = ["--verify", "--exclusive-open"];
const SWITCHES: [&str; 4] = ["--quiet", "--learn", "--json", "--raw"];
const WITH_VALUES: [&str; 13] = [
    "--budget",
    "--ctx",
    "-n",
    "--temp",
    "--top-p",
    "--top-k",
    "--seed",
    "--threads",
    "--cpus",
    "--file",
    "--stop",
    "--system",
    "--image",
];

/// Adds a hidden argument for each flag that a command lacks. Its id is the flag, dashes and all.
pub fn accept(cli: Command) -> Command {
    cli.mut_subcommands(|command| {
        let flags = match command.get_name() {
            name if COMMANDS.contains(&name) => [&ALWAYS_MET[..], &SWITCHES, &WITH_VALUES].concat(),
            "serve" | "compare" => ALWAYS_MET.into(),
            _ => Vec::new(),
        };
        // WASTE obeys `chat --raw`. We cannot, so it must not pass.
        let is_refused = |flag| (command.get_name(), flag) == ("chat", "--raw");
        let lacking = flags.into_iter().filter(|flag| !is_refused(flag) && !has(&command, flag));
        let hidden: Vec<_> = lacking.map(stand_in).collect();
        command.args(hidden)
    })
}

fn has(command: &Command, flag: &str) -> bool {
    command.get_arguments().any(|own| match flag.strip_prefix("--") {
        Some(long) => own.get_long_and_visible_aliases().is_some_and(|names| names.contains(&long)),
        None => own.get_short() == flag.chars().nth(1),
    })
}

fn stand_in(flag: &'static str) -> Arg {
    let action = if WITH_VALUES.contains(&flag) { ArgAction::Append } else { ArgAction::SetTrue };
    let argument = Arg::new(flag).hide(true).action(action);
    match flag {
        "-n" => argument.short('n'),
        "--quiet" => argument.short('q').long("quiet"),
        _ => argument.long(&flag[2..]),
    }
}

/// Names the flags that were given in vain.
pub fn note_ignored(matches: &ArgMatches) {
    let Some((command, matches)) = matches.subcommand() else { return };
    let is_given = |id: &&str| matches.value_source(id) == Some(clap::parser::ValueSource::CommandLine);
    let given: Vec<_> = matches.ids().map(clap::Id::as_str).filter(is_given).collect();
    let is_quiet = given.iter().any(|id| id.trim_start_matches('-') == "quiet");
    let ignored: Vec<_> =
        given.into_iter().filter(|id| id.starts_with('-') && !ALWAYS_MET.contains(id)).collect();
    if !ignored.is_empty() && !is_quiet {
        report::note(format_args!("{command} ignores {}", ignored.join(", ")));
    }
}
