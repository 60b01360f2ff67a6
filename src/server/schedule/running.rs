//! A job that has a sequence.

use std::time::Instant;

use crate::server::Shared;
use crate::server::chooser::{Chooser, Scratch};
use crate::server::error::ApiError;
use crate::server::job::{Job, Summary, Task, Update};
use crate::server::scope::Scope;
use crate::text::{Event, FinishReason};
use crate::{Counters, Input, Model};

pub(super) struct Running {
    pub job: Job,
    pub sequence: usize,
    /// The positions at which it has yet to leave a snapshot, last first.
    pub cuts: Vec<usize>,
    /// Whether its last pass failed.
    pub is_suspect: bool,
    chooser: Chooser,
    prompt_tokens: usize,
    cached_tokens: usize,
    started: Instant,
    first_token: Option<Instant>,
    counters: Counters,
}

impl Running {
    pub fn new(job: Job, model: &Model, sequence: usize, cached_tokens: usize, cuts: Vec<usize>) -> Self {
        job.ticket.progress.set(cached_tokens as u64);
        Self {
            sequence,
            cuts,
            is_suspect: false,
            chooser: Chooser::new(&job.task.rules, job.task.input.tokens(), model.isa()),
            prompt_tokens: job.task.input.len(),
            cached_tokens,
            started: Instant::now(),
            first_token: None,
            counters: model.counters(),
            job,
        }
    }

    pub fn input(&self) -> &Input {
        &self.job.task.input
    }

    pub fn scope(&self) -> Scope {
        self.job.task.scope
    }

    pub fn is_abandoned(&self) -> bool {
        self.job.updates.is_closed()
    }

    /// Whether there is room for a token, and for the end after it.
    pub fn can_send(&self) -> bool {
        self.job.updates.capacity() >= 2
    }

    /// Whether its next snapshot will be a start for `task`.
    pub fn will_serve(&self, task: &Task) -> bool {
        self.cuts.last().is_some_and(|&cut| self.leads_to(task, cut))
    }

    /// Whether `task` may go on from this job's first `len` positions.
    pub fn leads_to(&self, task: &Task, len: usize) -> bool {
        self.scope() == task.scope && len < task.input.len() && len <= self.input().shared_len(&task.input)
    }

    /// The positions up to its next snapshot or token.
    pub fn rows_wanted(&self, model: &Model) -> usize {
        let end = self.cuts.last().copied().unwrap_or(self.input().len());
        end.saturating_sub(model.reusable(self.sequence, self.input())).max(1)
    }

    /// Draws and sends the next token. There is a summary if it was the last.
    pub fn draw(
        &mut self,
        model: &Model,
        logits: &[f32],
        shared: &Shared,
        scratch: &mut Scratch,
    ) -> Result<Option<Summary>, ApiError> {
        let task = &mut self.job.task;
        #[cfg(test)]
        let logits = &shared.hooks.steer(task.input.len() - self.prompt_tokens, logits);
        let chosen =
            self.chooser.choose(&mut task.rules, logits, task.parser.channel(), &shared.grammars, scratch)?;
        let first_token = *self.first_token.get_or_insert_with(Instant::now);
        let (id, logprobs) = chosen.unzip();
        let (mut events, logprobs) = (Vec::new(), logprobs.flatten());
        if let Some(id) = id {
            task.input.push(id);
            events = task.parser.push(id);
        }
        let reply_tokens = task.input.len() - self.prompt_tokens;
        if id.is_none() || reply_tokens == task.max_tokens {
            events.extend(task.parser.finish());
        }
        if task.is_single_call
            && let Some(call) = events.iter().position(|event| matches!(event, Event::ToolCall(_)))
        {
            events.splice(call + 1.., [Event::Finished(FinishReason::ToolCalls)]);
        }
        let reason = events.pop_if(|event| matches!(event, Event::Finished(_)));
        if !events.is_empty() || logprobs.is_some() {
            _ = self.job.updates.try_send(Update::Token(events, logprobs));
        }
        let Some(Event::Finished(reason)) = reason else { return Ok(None) };
        Ok(Some(Summary {
            reason,
            prompt_tokens: self.prompt_tokens,
            cached_tokens: self.cached_tokens,
            reply_tokens,
            prompt_time: first_token - self.started,
            reply_time: first_token.elapsed(),
            counters: model.counters().since(self.counters),
        }))
    }
}
