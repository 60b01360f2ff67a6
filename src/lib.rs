//! Runs Mixture-of-Experts models far larger than RAM.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//! use wastenot::text::{Conversation, Event, Message};
//! use wastenot::{Generation, Model, Options, Token};
//!
//! let mut model = Model::open("granite", &Options::default())?;
//! let conversation = Conversation::new([Message::user("What is the capital of Italy?")]);
//! let input = model.prompter().render(&conversation, &[])?;
//! let mut parser = model.prompter().format()?.reply_parser(&conversation);
//! model.generate(input, &Generation::for_model(&model), &mut |token: Token| {
//!     for event in parser.push(token.id) {
//!         if let Event::Content(text) = event {
//!             print!("{text}");
//!         }
//!     }
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), wastenot::Error>(())
//! ```

mod error;
#[cfg(feature = "download")]
pub mod hub;
pub mod image;
mod model;
pub mod text;

pub use error::Error;
pub use model::{
    Ending, Generation, ImageLimits, Input, Listener, MemoryPlan, Model, Options, Prompter, Saved, Snapshot,
    StateError, Step, Token,
};
pub use wastenot_core::{Counters, Logits, Observer, Place, Sampling};
pub use wastenot_simd::InstructionSet;
