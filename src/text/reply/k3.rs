//! K3's replies: the inverse of its XTML, forgiving of elements that are left open.

use super::{Channel, Dialect, Event};
use crate::text::control::{K3_CLOSE, K3_OPEN, K3_SEP};
use crate::text::{ToolCall, json};

struct Tag {
    closes: bool,
    text: String,
}

impl Tag {
    fn name(&self) -> &str {
        self.text.split_whitespace().next().unwrap_or_default()
    }

    fn attribute(&self, key: &str) -> String {
        // Values hold no bare quote, so cutting at quotes alternates `key=` and value.
        let parts: Vec<&str> = self.text.split('"').collect();
        let is_key = |lead: &str| {
            lead.split_whitespace().next_back().and_then(|word| word.strip_suffix('=')) == Some(key)
        };
        let value = parts.chunks_exact(2).find(|pair| is_key(pair[0])).map_or("", |pair| pair[1]);
        value.replace("&quot;", "\"").replace("&amp;", "&")
    }
}

struct Element {
    tag: Tag,
    /// Its own, or for a name that we do not know, its parent's.
    channel: Channel,
    /// The text of an argument or `json` element, or the whole arguments text of a call that has the latter.
    body: Option<String>,
    /// A call's arguments so far, each as `"key": value`.
    members: Vec<String>,
}

pub(in crate::text) struct K3 {
    open: Vec<Element>,
    unfinished_tag: Option<Tag>,
}

impl K3 {
    /// Starts inside the elements that the prompt left open.
    pub fn new(thinks: bool) -> Self {
        let mut parser = Self { open: Vec::new(), unfinished_tag: None };
        for name in ["message", if thinks { "think" } else { "response" }] {
            parser.open(Tag { closes: false, text: name.into() });
        }
        parser
    }

    fn element_channel(&self) -> Channel {
        self.open.last().map_or(Channel::Markup, |element| element.channel)
    }

    fn open(&mut self, tag: Tag) {
        let channel = match tag.name() {
            "think" => Channel::Reasoning,
            "response" => Channel::Content,
            "tools" | "call" => Channel::Calls,
            _ => self.element_channel(),
        };
        let is_value = channel == Channel::Calls && matches!(tag.name(), "argument" | "json");
        self.open.push(Element { tag, channel, body: is_value.then(String::new), members: Vec::new() });
    }

    /// Ends the innermost element of this name, and those still open inside it.
    fn close(&mut self, name: &str, events: &mut Vec<Event>) {
        let Some(depth) = self.open.iter().rposition(|element| element.tag.name() == name) else { return };
        while self.open.len() > depth
            && let Some(Element { tag, body, members, .. }) = self.open.pop()
        {
            let call = self.open.iter_mut().rfind(|element| element.tag.name() == "call");
            match (tag.name(), body, call) {
                ("call", body, _) => {
                    let arguments = body.unwrap_or_else(|| format!("{{{}}}", members.join(", ")));
                    events.push(Event::ToolCall(ToolCall::new(None, tag.attribute("tool"), arguments)));
                }
                ("json", body, Some(call)) => call.body = body,
                ("argument", Some(body), Some(call)) => {
                    let is_json = tag.attribute("type") != "string" && json::is_valid(&body);
                    let value = if is_json { body } else { json::quote(&body) };
                    call.members.push(format!("{}: {value}", json::quote(&tag.attribute("key"))));
                }
                _ => {}
            }
        }
    }
}

impl Dialect for K3 {
    fn text(&mut self, text: String) -> Option<Event> {
        if let Some(tag) = &mut self.unfinished_tag {
            tag.text += &text;
            return None;
        }
        match self.element_channel() {
            Channel::Reasoning => Some(Event::Reasoning(text)),
            Channel::Content | Channel::Markup => Some(Event::Content(text)),
            Channel::Calls => {
                let element = self.open.last_mut().filter(|element| element.tag.name() != "call")?;
                element.body.as_mut()?.push_str(&text);
                None
            }
        }
    }

    fn control(&mut self, spelling: &str, events: &mut Vec<Event>) {
        match spelling {
            K3_OPEN | K3_CLOSE => {
                self.unfinished_tag = Some(Tag { closes: spelling == K3_CLOSE, text: String::new() });
            }
            K3_SEP => match self.unfinished_tag.take() {
                Some(tag) if tag.closes => self.close(tag.name(), events),
                Some(tag) => self.open(tag),
                None => {}
            },
            _ => {}
        }
    }

    fn channel(&self) -> Channel {
        if self.unfinished_tag.is_some() { Channel::Markup } else { self.element_channel() }
    }

    /// A model that stops by itself has said all that it meant to, so a call that it left open is whole.
    fn end(&mut self, cut_short: bool, events: &mut Vec<Event>) {
        if !cut_short {
            self.close("call", events);
        }
    }
}
