//! Constrained sampling. What a request demands ([`demands`]) is written as one grammar of the whole reply,
//! control tokens included ([`reply`]), and llguidance says which tokens may come next.

mod demands;
mod k3;
mod reply;
mod schema;

use std::fmt::Display;
use std::sync::{Arc, OnceLock};
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::error::ApiError;
use crate::text::{ChatFormat, Family, Tokenizer};
pub(super) use demands::Demands;

/// The tries of the vocabulary, while they are built.
const TOKEN_BYTES: usize = 400;
const LEXER_STATES: usize = 16_000;
const GRAMMAR_SYMBOLS: usize = 50_000;
/// A matcher at those limits.
const MATCHER_BYTES: usize = 32 << 20;
/// Several times what the deepest schema takes in an unoptimised build. Only what is touched takes memory.
const COMPILER_STACK_BYTES: usize = 64 << 20;

/// For the tries, a matcher for each sequence, and one for the request that is being checked.
pub(super) fn reserved_bytes(vocabulary: usize, sequences: usize) -> usize {
    vocabulary * TOKEN_BYTES + (sequences + 1) * MATCHER_BYTES
}

/// What a reply must fit. It waits in the queue as text, which is small.
pub(super) struct Grammar {
    lark: String,
    /// The field that an error names.
    field: String,
}

/// What all constraints on one model share.
pub(super) struct Grammars {
    tokenizer: Arc<Tokenizer>,
    family: Family,
    vocabulary: usize,
    stop_ids: Vec<u32>,
    /// Built for the first request that needs it.
    factory: OnceLock<Result<ParserFactory, String>>,
}

impl Grammars {
    pub fn new(format: &ChatFormat, vocabulary: usize) -> Self {
        Self {
            tokenizer: format.tokenizer().clone(),
            family: format.family(),
            vocabulary,
            stop_ids: format.stop_ids().iter().copied().filter(|&id| (id as usize) < vocabulary).collect(),
            factory: OnceLock::new(),
        }
    }

    pub fn is_text(&self, id: u32) -> bool {
        !self.tokenizer.is_control(id) && !self.stop_ids.contains(&id)
    }

    /// A grammar that is known to compile, or `None` if the reply is free.
    pub fn enforcing(&self, demands: &Demands) -> Result<Option<Grammar>, ApiError> {
        let Some(field) = demands.field(self.family) else { return Ok(None) };
        let grammar = Grammar { lark: reply::write(self, demands)?, field: field.into() };
        let Err(error) = self.compile(&grammar) else { return Ok(Some(grammar)) };
        // The compiler does not say which schema it failed on.
        for schema in demands.schemas() {
            self.compile(&Grammar {
                lark: format!("start: {}", schema.lark()),
                field: schema.field.clone(),
            })?;
        }
        Err(error)
    }

    /// One token more than the model has. It stands for all the stop tokens.
    fn end_id(&self) -> u32 {
        self.vocabulary as u32
    }

    fn build_factory(&self) -> Result<ParserFactory, String> {
        // An empty token matches only where a grammar names its id.
        let end = self.end_id();
        let text = |id| if self.is_text(id) { self.tokenizer.token_bytes(id).to_vec() } else { Vec::new() };
        let words: Vec<_> = (0..end).map(text).chain([b"\xFF<end>".to_vec()]).collect();
        let tokens: TokEnv =
            Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(end + 1, end), &words)));
        drop(words);
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        let limits = factory.quiet().limits_mut();
        (limits.max_lexer_states, limits.max_grammar_size) = (LEXER_STATES, GRAMMAR_SYMBOLS);
        limits.verbose_errors = false;
        Ok(factory)
    }

    fn compile(&self, Grammar { lark, field }: &Grammar) -> Result<Matcher, ApiError> {
        let factory =
            self.factory.get_or_init(|| self.build_factory()).as_ref().map_err(ApiError::internal)?;
        let compile = || factory.create_parser(TopLevelGrammar::from_lark(lark.clone()));
        let parser = thread::scope(|scope| {
            let compiler =
                thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
            let compiled = compiler.map_err(ApiError::internal)?.join();
            compiled.map_err(|_| ApiError::in_field(field, "it could not be compiled"))
        })?;
        Ok(Matcher::new(Ok(parser.map_err(|error| refusal(field, error))?)))
    }
}

/// One of llguidance's errors, less its place in our grammar and its quotation of it, which no client has seen.
fn refusal(field: &str, error: impl Display) -> ApiError {
    let message = error.to_string();
    let line = message.lines().next().unwrap_or_default();
    let placed = line.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    ApiError::in_field(field, placed.map_or(line, |(_, problem)| problem))
}

/// Keeps one reply within its grammar.
pub(super) struct Constraint {
    matcher: Matcher,
    field: String,
}

impl Constraint {
    pub fn new(grammars: &Grammars, grammar: Grammar) -> Result<Self, ApiError> {
        Ok(Self { matcher: grammars.compile(&grammar)?, field: grammar.field })
    }

    /// Bans the tokens that may not come next.
    pub fn restrict(&mut self, grammars: &Grammars, logits: &mut [f32]) -> Result<(), ApiError> {
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(|error| refusal(&self.field, error))?;
        if allowed.is_allowed(grammars.end_id()) {
            grammars.stop_ids.iter().for_each(|&id| allowed.allow_token(id));
        }
        allowed.iter_unset_entries(|id| {
            if let Some(logit) = logits.get_mut(id) {
                *logit = f32::NEG_INFINITY;
            }
        });
        if logits.iter().any(|logit| logit.is_finite()) {
            Ok(())
        } else {
            Err(ApiError::in_field(&self.field, "no token fits it"))
        }
    }

    /// Takes note of the token that was drawn.
    pub fn accept(&mut self, grammars: &Grammars, id: u32) -> Result<(), ApiError> {
        if grammars.stop_ids.contains(&id) {
            return Ok(());
        }
        self.matcher.consume_token(id).map_err(|error| refusal(&self.field, error))
    }
}
