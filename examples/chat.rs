//! Asks a model each question in turn, in one conversation, and prints the replies as they come.
//!
//!     cargo run --release --no-default-features --example chat -- FOLDER "Name a river." "How long is it?"

use std::error::Error;
use std::io::{self, Write};
use std::ops::ControlFlow;

use wastenot::{Chat, Generation, Model, Options, Update};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let folder = arguments.next().ok_or("usage: chat FOLDER QUESTION...")?;
    let mut model = Model::open(folder, &Options { snapshots: 1, ..Options::default() })?;
    let (mut chat, generation) = (Chat::default(), Generation::for_model(&model));
    let mut out = io::stdout();
    for question in arguments {
        chat.send(&mut model, &question, &[], &generation, |update| match update {
            Update::Content(text) if write!(out, "{text}").and_then(|()| out.flush()).is_err() => {
                ControlFlow::Break(())
            }
            _ => ControlFlow::Continue(()),
        })?;
        writeln!(out)?;
    }
    Ok(())
}
