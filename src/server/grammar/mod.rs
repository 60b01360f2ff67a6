//! Constrained sampling. llguidance says which text may come next; [`content`] and [`calls`] say where in a
//! reply that applies, and where the reply may turn or end.

mod calls;
mod content;

use std::sync::{Arc, OnceLock};
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::error::ApiError;
use crate::text::control::{K3_CLOSE, K3_OPEN, K3_SEP};
use crate::text::{ChatFormat, ResponseFormat, Tokenizer};
pub(super) use calls::CallList;
pub(super) use content::Constraint;

/// The tries of the vocabulary, while they are built.
const TOKEN_BYTES: usize = 400;
const LEXER_STATES: usize = 16_000;
const GRAMMAR_SYMBOLS: usize = 50_000;
const MAX_VALUES: usize = 4096;
/// A matcher at those limits.
const MATCHER_BYTES: usize = 32 << 20;
/// llguidance follows `$ref` by recursion, so a chain of them is nesting too. It is no deeper than the number
/// of objects and lists that have a `$ref` somewhere inside.
const MAX_REFERRING: usize = 1024;
/// Several times what that depth takes in an unoptimised build. Only what is touched takes memory.
const COMPILER_STACK_BYTES: usize = 64 << 20;
/// Unbounded white space is where a model that would rather not write JSON stays for ever.
const WHITE_SPACE: &str = r"[\x20\x0A\x0D\x09]{1,40}";

/// For the tries, a matcher for each sequence, and one for the request that is being checked.
pub(super) fn reserved_bytes(vocabulary: usize, sequences: usize) -> usize {
    vocabulary * TOKEN_BYTES + (sequences + 1) * MATCHER_BYTES
}

/// What a reply must fit. It waits in the queue as text, which is small.
pub(super) struct Schema {
    json: String,
    /// Whether calls may take the content's place.
    may_call: bool,
}

impl Schema {
    pub fn new(format: ResponseFormat, may_call: bool) -> Result<Option<Self>, ApiError> {
        let schema = match format {
            ResponseFormat::Text => return Ok(None),
            ResponseFormat::JsonObject => json!({"type": "object"}),
            ResponseFormat::JsonSchema(schema @ Value::Object(_)) => schema,
            ResponseFormat::JsonSchema(_) => return Err(unusable("the schema is not an object")),
        };
        let (values, referring) = measure(&schema);
        if values > MAX_VALUES || referring > MAX_REFERRING {
            return Err(unusable(format_args!(
                "the schema has {values} JSON values, and {referring} lead to a $ref; the limits are {MAX_VALUES} and {MAX_REFERRING}"
            )));
        }
        Ok(Some(Self { json: to_text(schema), may_call }))
    }
}

/// An object schema, with our options in place of any that it has.
fn to_text(mut schema: Value) -> String {
    schema["x-guidance"] = json!({"whitespace_pattern": WHITE_SPACE});
    schema.to_string()
}

/// The values in a tree, and those of them that have a `$ref` somewhere inside.
fn measure(value: &Value) -> (usize, usize) {
    let members = value.as_object().into_iter().flat_map(|members| members.values());
    let parts = value.as_array().into_iter().flatten().chain(members).map(measure);
    let (values, referring) = parts.fold((1, 0), |sum, part| (sum.0 + part.0, sum.1 + part.1));
    (values, referring + usize::from(referring > 0 || value.get("$ref").is_some()))
}

fn unusable(problem: impl std::fmt::Display) -> ApiError {
    ApiError::in_field("response_format", problem)
}

/// What all constraints on one model share.
pub(super) struct Grammars {
    tokenizer: Arc<Tokenizer>,
    vocabulary: usize,
    stop_ids: Vec<u32>,
    calls_opener: Option<u32>,
    /// K3's tokens that start an opening tag, start a closing tag, and end either.
    tag_ids: [Option<u32>; 3],
    /// Built for the first request that needs it.
    factory: OnceLock<Result<ParserFactory, String>>,
}

impl Grammars {
    pub fn new(format: &ChatFormat, vocabulary: usize) -> Self {
        let tokenizer = format.tokenizer().clone();
        Self {
            vocabulary,
            stop_ids: format.stop_ids().to_vec(),
            calls_opener: format.calls_opener(),
            tag_ids: [K3_OPEN, K3_CLOSE, K3_SEP].map(|spelling| tokenizer.control_id(spelling)),
            tokenizer,
            factory: OnceLock::new(),
        }
    }

    pub fn is_text(&self, id: u32) -> bool {
        !self.tokenizer.is_control(id) && !self.stop_ids.contains(&id)
    }

    fn build_factory(&self) -> Result<ParserFactory, String> {
        // One more token stands for the end, which is ours to allow. Empty tokens never match.
        let end = self.vocabulary as u32;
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

    fn matcher(&self, schema: &str) -> Result<Matcher, ApiError> {
        let factory =
            self.factory.get_or_init(|| self.build_factory()).as_ref().map_err(ApiError::internal)?;
        let grammar = TopLevelGrammar::from_json_schema(serde_json::from_str(schema).map_err(unusable)?);
        let compile =
            || factory.create_parser(grammar).map(|parser| Matcher::new(Ok(parser))).map_err(unusable);
        thread::scope(|scope| {
            let compiler =
                thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
            compiler.map_err(ApiError::internal)?.join().map_err(|_| unusable("it could not be compiled"))?
        })
    }
}

/// Bans all tokens but the text that `matcher` takes next, and `others`.
fn allow_only(matcher: Option<&mut Matcher>, others: &[u32], logits: &mut [f32]) -> Result<(), ApiError> {
    let matcher = matcher.filter(|matcher| !matcher.is_stopped());
    let text = matcher.map(Matcher::compute_mask).transpose().map_err(unusable)?;
    for (id, logit) in (0..).zip(logits.iter_mut()) {
        if !text.as_ref().is_some_and(|text| text.is_allowed(id)) && !others.contains(&id) {
            *logit = f32::NEG_INFINITY;
        }
    }
    if logits.iter().any(|logit| logit.is_finite()) {
        Ok(())
    } else {
        Err(unusable("no token fits the schema"))
    }
}
