//! A conversation in which no position is computed twice.
//!
//! Rendering a reply again seldom gives the very tokens that were drawn, and a template may tell the date. So
//! the tokens that the model has seen are kept, and only what follows them is taken from a new rendering.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use serde_json::json;

use super::{Ending, Generation, Input, Model, Saved, Snapshot, StateError, Update};
use crate::Error;
use crate::text::{ChatFormat, Conversation, Message, Part, Reply, Thinking};

/// Turns between a user and a model, on its sequence 0.
///
/// It keeps one [`Snapshot`], to go back to when a turn fails or is cancelled: count it in
/// [`Options::snapshots`](crate::Options::snapshots).
#[derive(Clone, Debug, Default)]
pub struct Chat {
    /// A reply ends before the first of these in its content.
    pub stop_strings: Vec<String>,
    conversation: Conversation,
    /// All that the model has been shown and has drawn, less the last reply's stop token.
    transcript: Input,
    before_turn: Snapshot,
}

impl Chat {
    /// A conversation that has not begun.
    pub fn new(system: Option<&str>, thinking: Thinking) -> Self {
        let conversation = Conversation { thinking, ..Conversation::new(system.map(Message::system)) };
        Self { conversation, ..Self::default() }
    }

    /// The messages so far.
    pub fn messages(&self) -> &[Message] {
        &self.conversation.messages
    }

    /// The positions so far.
    pub fn transcript(&self) -> &Input {
        &self.transcript
    }

    /// Adds a user's message, with image files before its text, and the model's reply, as [`Model::stream`]
    /// gives it. A reply that is stopped stays as far as it got. After an error, or a stop before the first
    /// token, the conversation is as it was.
    pub fn send(
        &mut self,
        model: &mut Model,
        text: &str,
        images: &[Arc<[u8]>],
        generation: &Generation,
        mut watch: impl FnMut(Update<'_>) -> ControlFlow<()>,
    ) -> Result<(Reply, Ending), Error> {
        let (mut conversation, mut message) = (self.conversation.clone(), Message::user(text));
        message.content.splice(..0, images.iter().map(|_| Part::image("")));
        conversation.messages.push(message);
        let files: Vec<_> = self.transcript.image_files().chain(images).cloned().collect();
        let prompter = model.prompter().clone();
        let format = prompter.format()?;
        let prompt = go_on(&self.transcript, prompter.render(&conversation, &files)?, format);
        model.check(&prompt)?;

        self.catch_up(model)?;
        model.snapshot_into(0, &mut self.before_turn);
        let parser = format.reply_parser(&conversation).with_stop_strings(&self.stop_strings);
        let (mut transcript, mut has_begun) = (Input { turn_ends: Vec::new(), ..prompt.clone() }, false);
        let (reply, ending) = model.stream(prompt, parser, generation, |update| {
            if let Update::Token(token) = update {
                has_begun = true;
                if !format.stop_ids().contains(&token.id) {
                    transcript.push(token.id);
                }
            }
            watch(update)
        })?;
        if has_begun {
            conversation.messages.push(reply.clone().into());
            (self.conversation, self.transcript) = (conversation, transcript);
        }
        Ok((reply, ending))
    }

    /// Writes the messages and the model's state to a file, in one step.
    pub fn save(&self, model: &mut Model, path: impl AsRef<Path>) -> Result<(), Error> {
        self.catch_up(model)?;
        let effort = match &self.conversation.thinking {
            Thinking::Unspecified => None,
            Thinking::Off => Some("none"),
            Thinking::Effort(effort) => Some(effort.as_str()),
        };
        let request = json!({ "messages": self.conversation.messages, "reasoning_effort": effort });
        model.save_ahead(0, &self.transcript, path.as_ref(), request.to_string().as_bytes())
    }

    /// Becomes the conversation that [`Self::save`] wrote. A file that is refused changes nothing.
    pub fn load(&mut self, model: &mut Model, path: impl AsRef<Path>) -> Result<(), Error> {
        let conversation = |saved: &Saved| {
            serde_json::from_slice(&saved.attachment)
                .map_err(|_| Error::State { path: path.as_ref().into(), problem: StateError::NoMessages })
        };
        conversation(&Saved::read(&path)?)?;
        let saved = model.load_state(0, &path)?;
        (self.conversation, self.transcript) = (conversation(&saved)?, saved.input);
        self.before_turn = Snapshot::default();
        Ok(())
    }

    /// Makes the sequence hold as much of the transcript as is to be had without computing, and nothing else.
    fn catch_up(&self, model: &mut Model) -> Result<(), Error> {
        let held = model.held(0);
        if self.transcript.starts_with(held) && held.len() >= self.before_turn.input().len() {
            Ok(())
        } else {
            model.restore(0, &self.before_turn)
        }
    }
}

/// The transcript, then what closes its last reply, then the later turns of `rendered`.
///
/// A reply that was cut short may have left elements open. Its control tokens are ticked off against those of
/// the same turn as rendered, and the rest of that turn closes it.
fn go_on(transcript: &Input, rendered: Input, format: &ChatFormat) -> Input {
    let turns = || transcript.tokens().split(|id| format.stop_ids().contains(id));
    let (finished, drawn) = (turns().count() - 1, turns().next_back().unwrap_or_default());
    let Some(&[start, end, ..]) = finished.checked_sub(1).and_then(|last| rendered.turn_ends().get(last..))
    else {
        return rendered;
    };
    let is_control = |id: u32| format.tokenizer().is_control(id);
    // The turn's stop token is the last place that this can give.
    let next_control =
        |from: usize| (from..end).find(|&at| is_control(rendered.tokens[at])).unwrap_or(end - 1);
    let (mut from, mut ends_in_step) = (start, false);
    for &id in drawn {
        ends_in_step = is_control(id) && id == rendered.tokens[next_control(from)];
        if ends_in_step {
            from = next_control(from) + 1;
        }
    }
    let mut input = transcript.clone();
    input.append(&rendered, if ends_in_step { from } else { next_control(from) });
    input
}
