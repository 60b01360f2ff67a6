//! Kimi-Linear's format, for a model that comes without its template.

use super::PromptBuilder;
use crate::text::control::{
    ARGUMENTS_BEGIN, CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END, IM_END, IM_MIDDLE,
};
use crate::text::{Conversation, Error, Role, ToolCall, json};

pub(super) fn render(prompt: &mut PromptBuilder, conversation: &Conversation) -> Result<(), Error> {
    let tools = conversation.declared_tools()?;
    if !tools.is_empty() {
        start_turn(prompt, Role::System, "tool_declare")?;
        prompt.text(&json::canonical(tools));
        prompt.control(IM_END)?;
    }
    for message in &conversation.messages {
        start_turn(prompt, message.role, message.given_name().unwrap_or(message.role.word()))?;
        if message.role == Role::Tool {
            prompt.text(&format!("## Return of {}\n", message.tool_call_id.as_deref().unwrap_or_default()));
        }
        prompt.text(&message.text());
        if message.role == Role::Assistant && !message.tool_calls.is_empty() {
            write_calls(prompt, &message.tool_calls)?;
        }
        prompt.control(IM_END)?;
    }
    start_turn(prompt, Role::Assistant, Role::Assistant.word())
}

fn start_turn(prompt: &mut PromptBuilder, role: Role, name: &str) -> Result<(), Error> {
    prompt.control(match role {
        Role::System | Role::Tool => "<|im_system|>",
        Role::User => "<|im_user|>",
        Role::Assistant => "<|im_assistant|>",
    })?;
    prompt.text(name);
    prompt.control(IM_MIDDLE)
}

fn write_calls(prompt: &mut PromptBuilder, calls: &[ToolCall]) -> Result<(), Error> {
    prompt.control(CALLS_BEGIN)?;
    for (index, call) in calls.iter().enumerate() {
        prompt.control(CALL_BEGIN)?;
        prompt.text(&call_id(call, index));
        prompt.control(ARGUMENTS_BEGIN)?;
        prompt.text(&call.function.arguments);
        prompt.control(CALL_END)?;
    }
    prompt.control(CALLS_END)
}

/// The id is all that the model sees of a call's name, so a call without one gets what the model would write.
pub(super) fn call_id(call: &ToolCall, index: usize) -> String {
    call.id.clone().unwrap_or_else(|| format!("functions.{}:{index}", call.function.name))
}
