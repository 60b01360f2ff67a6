//! Granite's replies: content, then perhaps `<|tool_call|>` and a JSON list of calls.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Channel, Dialect, Event};
use crate::text::ToolCall;
use crate::text::control::{GRANITE_CALLS, GRANITE_PLAIN_OPENER};

pub(in crate::text) enum Granite {
    /// All text so far, which may yet become the plain opener.
    Start(String),
    Content,
    /// All text from the opener on.
    Calls(String),
}

#[derive(Deserialize)]
struct Call<'a> {
    name: String,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
}

impl Granite {
    pub fn new(may_call: bool) -> Self {
        if may_call { Self::Start(String::new()) } else { Self::Content }
    }

    fn leave_start(&mut self) -> Option<Event> {
        let Self::Start(held) = self else { return None };
        let held = std::mem::take(held);
        if held.starts_with(GRANITE_PLAIN_OPENER) {
            *self = Self::Calls(held);
            return None;
        }
        *self = Self::Content;
        Some(Event::Content(held))
    }
}

impl Dialect for Granite {
    fn text(&mut self, text: String) -> Option<Event> {
        match self {
            Self::Start(held) => {
                held.push_str(&text);
                if held.len() < GRANITE_PLAIN_OPENER.len() && GRANITE_PLAIN_OPENER.starts_with(held.as_str())
                {
                    return None;
                }
                self.leave_start()
            }
            Self::Content => Some(Event::Content(text)),
            Self::Calls(calls) => {
                calls.push_str(&text);
                None
            }
        }
    }

    fn control(&mut self, spelling: &str, events: &mut Vec<Event>) {
        if spelling == GRANITE_CALLS && self.channel() == Channel::Content {
            events.extend(self.leave_start());
            *self = Self::Calls(String::new());
        }
    }

    fn channel(&self) -> Channel {
        if matches!(self, Self::Calls(_)) { Channel::Calls } else { Channel::Content }
    }

    /// Calls are read one by one, so that those before a cut or a mistake count: the model often adds a
    /// brace. What is left is an unfinished call if the reply was cut short, and otherwise content.
    fn end(&mut self, cut_short: bool, events: &mut Vec<Event>) {
        events.extend(self.leave_start());
        let Self::Calls(text) = self else { return };
        let mut rest = text.strip_prefix(GRANITE_PLAIN_OPENER).unwrap_or(text);
        loop {
            rest = rest.trim_start_matches(|c: char| c.is_whitespace() || matches!(c, '[' | ',' | ']' | '}'));
            let mut stream = serde_json::Deserializer::from_str(rest).into_iter::<Call>();
            match stream.next() {
                Some(Ok(Call { name, arguments })) => {
                    let arguments = arguments.map_or("{}", RawValue::get);
                    // Arguments written as a string are the text that a client expects.
                    let arguments =
                        serde_json::from_str::<String>(arguments).unwrap_or_else(|_| arguments.into());
                    events.push(Event::ToolCall(ToolCall::new(None, name, arguments)));
                    rest = &rest[stream.byte_offset()..];
                }
                Some(Err(_)) if !cut_short => return events.push(Event::Content(rest.into())),
                _ => return,
            }
        }
    }
}
