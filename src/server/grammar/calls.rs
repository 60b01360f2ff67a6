//! Granite's calls. They are one JSON list with no control tokens to hold its shape, and at three bits the
//! model seldom keeps to it unaided.

use llguidance::Matcher;
use serde_json::{Value, json};

use super::{Grammars, allow_only, to_text};
use crate::server::error::ApiError;
use crate::text::Channel;
use crate::text::control::GRANITE_CALLS;

/// Keeps a reply's calls to a list of declared names, each with an object of arguments.
pub(in crate::server) struct CallList {
    schema: String,
    /// What has followed the opener in the opener's last token.
    overhang: String,
    /// Made when the calls begin.
    matcher: Option<Matcher>,
}

impl CallList {
    /// `None` unless the model is Granite and there are tools.
    pub fn new(grammars: &Grammars, tools: &[Value]) -> Option<Self> {
        grammars.tokenizer.control_id(GRANITE_CALLS)?;
        let names: Vec<_> = tools.iter().filter_map(|tool| tool["function"]["name"].as_str()).collect();
        let (name, arguments) = (json!({"enum": names}), json!({"type": "object"}));
        let call = |properties: Value| json!({"type": "object", "properties": properties, "required": ["name", "arguments"], "additionalProperties": false});
        // Members come in the order of their schema, and the model knows both.
        let orders =
            [json!({"name": name, "arguments": arguments}), json!({"arguments": arguments, "name": name})];
        let schema = to_text(json!({"type": "array", "minItems": 1, "items": {"anyOf": orders.map(call)}}));
        (!names.is_empty()).then_some(Self { schema, overhang: String::new(), matcher: None })
    }

    /// Bans the tokens that may not come next.
    pub fn restrict(
        &mut self,
        grammars: &Grammars,
        channel: Channel,
        logits: &mut [f32],
    ) -> Result<(), ApiError> {
        if channel != Channel::Calls {
            return Ok(());
        }
        let matcher = match &mut self.matcher {
            Some(matcher) => matcher,
            none => none.insert(grammars.matcher(&self.schema)?),
        };
        let overhang = grammars.tokenizer.encode(std::mem::take(&mut self.overhang).trim_start());
        matcher.try_consume_tokens(&overhang).map_err(ApiError::internal)?;
        let ends =
            if matcher.is_accepting().map_err(ApiError::internal)? { &grammars.stop_ids[..] } else { &[] };
        allow_only(Some(matcher), ends, logits)
    }

    /// Takes note of the token that was drawn.
    pub fn accept(&mut self, grammars: &Grammars, id: u32) -> Result<(), ApiError> {
        match &mut self.matcher {
            Some(matcher) if grammars.is_text(id) => matcher.consume_token(id).map_err(ApiError::internal)?,
            Some(_) => {}
            // Both openers end with the only `>` that they have.
            None => {
                self.overhang =
                    grammars.tokenizer.decode(&[id]).split_once('>').map_or("", |(_, rest)| rest).into()
            }
        }
        Ok(())
    }
}
