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
            (_, CALLS_BEGIN) => Self::BetweenCalls,
            (_, CALLS_END) => Self::Content,
            (_, CALL_BEGIN) => Self::Id(String::new()),
            (Self::Id(id), ARGUMENTS_BEGIN) => Self::Arguments { id, arguments: String::new() },
            (Self::Id(_), CALL_END) => Self::BetweenCalls,
            (Self::Arguments { id, arguments }, CALL_END) => {
                let id = id.trim();
                events.push(Event::ToolCall(ToolCall::new(
                    Some(id.into()),
                    function_name(id),
                    arguments.trim(),
                )));
                Self::BetweenCalls
            }
            (state, _) => state,
        };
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
