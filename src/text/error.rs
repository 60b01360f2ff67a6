use std::io;

/// Why a model's text files could not be loaded, or a conversation could not be rendered.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file could not be read.
    #[error("cannot read {file}: {cause}")]
    Read {
        /// The file's name within the model.
        file: &'static str,
        /// What the reader reported.
        cause: io::Error,
    },
    /// A file is damaged, or asks for something that is not implemented.
    #[error("{file}: {reason}")]
    File {
        /// The file's name within the model.
        file: &'static str,
        /// What is wrong with it.
        reason: String,
    },
    /// None of the tokenizer files is there.
    #[error("the model has no tokenizer (tiktoken.model, tokenizer.model or tokenizer.json)")]
    NoTokenizer,
    /// The model can only continue raw text.
    #[error("the model has no chat format: neither Kimi's control tokens nor a chat template")]
    NoChatFormat,
    /// The conversation needs a control token that the vocabulary lacks.
    #[error("the model's tokenizer has no control token {0}")]
    MissingControl(String),
    /// The conversation cannot be put to this model. A server answers 400.
    #[error("{0}")]
    Request(String),
}

impl Error {
    pub(super) fn file(file: &'static str, reason: impl ToString) -> Self {
        Self::File { file, reason: reason.to_string() }
    }
}
