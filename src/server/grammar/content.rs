//! `response_format`: a reply that ends by itself has whole JSON as its content, or opens calls instead.

use llguidance::Matcher;

use super::{Grammars, Schema, allow_only, unusable};
use crate::server::error::ApiError;
use crate::text::Channel;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Before,
    Writing,
    /// The JSON has been closed, or calls have begun.
    After,
}

/// Keeps one reply within its schema.
pub(in crate::server) struct Constraint {
    matcher: Matcher,
    may_call: bool,
    stage: Stage,
    is_in_tag: bool,
}

impl Constraint {
    pub fn new(grammars: &Grammars, schema: &Schema) -> Result<Self, ApiError> {
        let matcher = grammars.matcher(&schema.json)?;
        Ok(Self { matcher, may_call: schema.may_call, stage: Stage::Before, is_in_tag: false })
    }

    /// Whether text would reach the client as content. Between K3's elements it would.
    fn is_content(&self, channel: Channel) -> bool {
        channel == Channel::Content || channel == Channel::Markup && !self.is_in_tag
    }

    /// Bans the tokens that may not come next.
    pub fn restrict(
        &mut self,
        grammars: &Grammars,
        channel: Channel,
        logits: &mut [f32],
    ) -> Result<(), ApiError> {
        if channel == Channel::Calls && self.may_call {
            self.stage = Stage::After;
        }
        let is_whole = match self.stage {
            Stage::Before => false,
            Stage::Writing => self.matcher.is_accepting().map_err(unusable)?,
            Stage::After => true,
        };
        let mut allowed = if is_whole { grammars.stop_ids.clone() } else { Vec::new() };
        if !self.is_content(channel) {
            let early_ends = (0..).zip(logits).filter(|(id, _)| !is_whole && grammars.stop_ids.contains(id));
            early_ends.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
            return Ok(());
        }

        let [open, close, _] = grammars.tag_ids;
        let is_between = channel == Channel::Markup;
        if is_between {
            allowed.extend(open);
        }
        if is_whole || self.may_call && self.stage == Stage::Before {
            allowed.extend(close);
            allowed.extend(grammars.calls_opener.filter(|_| self.may_call));
        }
        let takes_text = !is_between && self.stage != Stage::After;
        allow_only(takes_text.then_some(&mut self.matcher), &allowed, logits)
    }

    /// Takes note of the token that was drawn.
    pub fn accept(&mut self, grammars: &Grammars, channel: Channel, id: u32) -> Result<(), ApiError> {
        if grammars.is_text(id) {
            if self.is_content(channel) {
                self.stage = Stage::Writing;
                self.matcher.consume_token(id).map_err(unusable)?;
            }
            return Ok(());
        }
        if self.stage == Stage::Writing {
            self.stage = Stage::After;
        }
        if grammars.tag_ids.contains(&Some(id)) {
            self.is_in_tag = grammars.tag_ids[2] != Some(id);
        }
        Ok(())
    }
}
