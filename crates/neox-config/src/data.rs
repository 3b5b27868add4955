//! The data of a run.

use std::path::PathBuf;

/// Where tokens come from.
#[derive(Clone, Debug, PartialEq)]
pub struct Data {
    /// The documents of training, validation and test.
    pub sets: DataSets,
    /// Files and folders, or one prefix, that take the place of a [split](DataSets::Split)'s
    /// validation documents.
    pub valid_paths: Vec<PathBuf>,
    /// Whether a split holds out documents from all over its corpus, and not the last ones.
    pub shuffles_split: bool,
    /// The most documents that a split holds out for validation, and for the test.
    pub split_limit: Option<usize>,
    /// The fields of records that are tokenised: `NAME`, or `PROMPT,COMPLETION`.
    pub fields: Option<String>,
    /// Builds a prompt from a record's fields.
    pub prompt_template: Option<String>,
    /// `auto`, `none`, `plain` or the path of a chat template.
    pub chat_template: Option<PathBuf>,
    /// How documents become samples.
    pub packing: Packing,
    /// Whether an example longer than a sample is cut short or left out. Unset, it is an error.
    pub allow_chopped: Option<bool>,
    /// Whether the run may resume on other files than it has trained on.
    pub allow_changed: bool,
    /// The memory of the sample order, once a [`Survey`] has found it.
    pub order_bytes: u64,
    /// How full its micro batches get, if a [`Survey`] has found that they are not all full.
    pub fullest: Option<Fullest>,
    /// Whether the token after the end of a document is left out of the loss.
    pub mask_after_eod: bool,
    /// The tokenizer that made, or will make, the tokens.
    pub tokenizer: Tokenizer,
}

/// What only the data can say of a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    /// The length at which its examples are whole, in place of the key's.
    pub seq_length: Option<usize>,
    /// The length at which its held-out examples are whole, if that is more.
    pub held_out_length: Option<usize>,
    /// Whether examples that are longer still are cut, whatever `allow_chopped` says.
    pub must_chop: bool,
    /// Whether it is preference pairs.
    pub has_pairs: bool,
    /// Whether none of the training data has labels, so that every token counts.
    pub is_plain_text: bool,
    /// What `train_epochs: auto` comes to, if that is not the usual number.
    pub epochs: Option<u64>,
    /// The steps that the epochs come to.
    pub steps: Option<u64>,
    /// The memory of the sample order.
    pub order_bytes: u64,
    /// How full the micro batches of examples get.
    pub fullest: Option<Fullest>,
}

/// Bounds on the training batches of a run whose examples are short, or count only in part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fullest {
    /// The inputs of the longest sample.
    pub length: usize,
    /// The most targets that count in one sample.
    pub counted_in_sample: usize,
    /// The most in one micro batch.
    pub counted_in_batch: usize,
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
    /// If those are the chosen answers of pairs, the `path` and the `labels` of the rejected ones.
    pub rejected: Option<(PathBuf, Option<PathBuf>)>,
    /// Its share of the samples, relative to the others'.
    pub weight: f64,
}

/// How documents become samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// Plain text is joined, and cut wherever a sample ends. Examples are packed whole.
    Packed,
    /// A sample has as many whole documents as fit.
    UntilOverflow,
    /// A sample has one document.
    Unpacked,
    /// Plain text is joined as by `Packed`, and a sample has one example.
    Auto,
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
    /// A SentencePiece `.model` file alone, as upstream's `SPMTokenizer`.
    SentencePiece(PathBuf),
    /// A model's folder whose only vocabulary is SentencePiece's `tokenizer.model`.
    SentencePieceFolder(PathBuf),
    /// The name of one of OpenAI's encodings, as upstream's `TiktokenTokenizer`.
    Tiktoken(String),
    /// A model on the Hugging Face hub.
    Hub(String),
    /// UTF-8 bytes, as upstream's `CharLevelTokenizer`.
    Bytes,
}
