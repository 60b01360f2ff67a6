//! Kimi-Linear's replies: content, and a section of calls.

use super::{Channel, Dialect, Event};
use crate::text::ToolCall;
use crate::text::control::{ARGUMENTS_BEGIN, CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END};

#[derive(Default)]
pub(in crate::text) enum KimiLinear {
    #[default]
    Content,
    BetweenCalls,
    Id(String),
    Arguments {
        id: String,
        arguments: String,
    },
}

impl KimiLinear {
    /// The call that the model has moved on from, whether or not it wrote the token that ends one.
    fn into_call(self) -> Option<Event> {
        let Self::Arguments { id, arguments } = self else { return None };
        let id = id.trim();
        Some(Event::ToolCall(ToolCall::new(Some(id.into()), function_name(id), arguments.trim())))
    }
}

impl Dialect for KimiLinear {
    fn text(&mut self, text: String) -> Option<Event> {
        match self {
            Self::Content => return Some(Event::Content(text)),
            Self::BetweenCalls => {}
            Self::Id(field) | Self::Arguments { arguments: field, .. } => field.push_str(&text),
        }
        None
    }

    fn control(&mut self, spelling: &str, events: &mut Vec<Event>) {
        *self = match (std::mem::take(self), spelling) {
            (Self::Id(id), ARGUMENTS_BEGIN) => Self::Arguments { id, arguments: String::new() },
            (state, CALLS_BEGIN | CALLS_END | CALL_BEGIN)
            | (state @ (Self::Id(_) | Self::Arguments { .. }), CALL_END) => {
                events.extend(state.into_call());
                match spelling {
                    CALLS_END => Self::Content,
                    CALL_BEGIN => Self::Id(String::new()),
                    _ => Self::BetweenCalls,
                }
            }
            (state, _) => state,
        };
    }

    fn end(&mut self, cut_short: bool, events: &mut Vec<Event>) {
        if !cut_short {
            events.extend(std::mem::take(self).into_call());
        }
    }

    fn channel(&self) -> Channel {
        if matches!(self, Self::Content) { Channel::Content } else { Channel::Calls }
    }
}

/// The `NAME` of `functions.NAME:N`.
fn function_name(id: &str) -> &str {
    let id = id.strip_prefix("functions.").unwrap_or(id);
    match id.rsplit_once(':') {
        Some((name, index)) if index.bytes().all(|byte| byte.is_ascii_digit()) => name,
        _ => id,
    }
}
