//! The data of a run.

use std::path::PathBuf;

/// Where tokens come from.
#[derive(Clone, Debug, PartialEq)]
pub struct Data {
    /// The documents of training, validation and test.
    pub sets: DataSets,
    /// The fields of records that are tokenised: `NAME`, or `PROMPT,COMPLETION`.
    pub fields: Option<String>,
    /// How documents become samples.
    pub packing: Packing,
    /// Whether the token after the end of a document is left out of the loss.
    pub mask_after_eod: bool,
    /// The tokenizer that made, or will make, the tokens.
    pub tokenizer: Tokenizer,
}

/// The documents of training, validation and test.
#[derive(Clone, Debug, PartialEq)]
pub enum DataSets {
    /// One corpus, divided by documents.
    Split {
        /// One `.bin`/`.idx` prefix, or files and folders of text that are joined in this order.
        paths: Vec<PathBuf>,
        /// Relative shares of documents for training, validation and test.
        shares: [f64; 3],
    },
    /// A blend of corpora for each.
    Lists {
        /// Training's, which is not empty, then validation's and test's.
        lists: [Vec<DataSet>; 3],
        /// If set, weights follow from the numbers of documents, with this exponent.
        alpha: Option<f64>,
    },
}

/// One corpus of a blend.
#[derive(Clone, Debug, PartialEq)]
pub struct DataSet {
    /// A `.bin`/`.idx` prefix, or a file or folder of text.
    pub path: PathBuf,
    /// The prefix of the labels that say which of its tokens are trained on.
    pub labels: Option<PathBuf>,
    /// Its share of the samples, relative to the others'.
    pub weight: f64,
}

/// How documents become samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// Documents are joined, and cut wherever a sample ends.
    Packed,
    /// A sample has as many whole documents as fit.
    UntilOverflow {
        /// Whether a document longer than a sample is cut short, and not left out.
        chop: bool,
    },
    /// A sample has one document.
    Unpacked {
        /// Whether a document longer than a sample is cut short, and not left out.
        chop: bool,
    },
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
