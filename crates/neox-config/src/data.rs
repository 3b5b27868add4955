//! The data of a run.

use std::path::PathBuf;

/// Where tokens come from.
#[derive(Clone, Debug, PartialEq)]
pub struct Data {
    /// A `.bin`/`.idx` prefix, or a file of text or JSON Lines.
    pub path: PathBuf,
    /// Relative shares of documents for training, validation and test.
    pub split: [f64; 3],
    /// The tokenizer that made, or will make, the tokens.
    pub tokenizer: Tokenizer,
}

/// Where a tokenizer comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tokenizer {
    /// GPT-2's pair of files.
    Gpt2 {
        /// `vocab.json`.
        vocab: PathBuf,
        /// `merges.txt`.
        merges: PathBuf,
    },
    /// A `tokenizer.json`.
    Json(PathBuf),
    /// A model on the Hugging Face hub.
    Hub(String),
    /// UTF-8 bytes, as upstream's `CharLevelTokenizer`.
    Bytes,
}
