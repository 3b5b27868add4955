//! GPT-NeoX's tokenizers, `.bin`/`.idx` files and sample order.
//!
//! Text goes through a [`Tokenizer`] into a [`Corpus`], [`split`] divides its documents, and
//! [`Samples`] packs one range of them, or blends several corpora: plain text in the order that
//! GPT-NeoX would, and examples whole and apart.
//!
//! ```
//! use std::sync::Arc;
//! use neox_data::{Corpus, Fields, MicroBatches, SampleOrder, Samples, Tokenizer, split};
//!
//! # let folder = tempfile::tempdir()?;
//! # let (path, cache) = (folder.path().join("book.txt"), Some(folder.path()));
//! # std::fs::write(&path, "All work and no play.\n".repeat(1000))?;
//! let tokenizer = Tokenizer::bytes();
//! let corpus = Arc::new(Corpus::load(&[path], &Fields::default(), &tokenizer, cache)?);
//! let [train, _valid, _test] = split(corpus.documents(), [969.0, 30.0, 1.0]);
//! let (wanted, seq_length, seed) = (400, 64, 1234);
//! let order = SampleOrder::packed(wanted, seq_length, seed, tokenizer.vocab_size());
//! let batches = MicroBatches::new(Samples::new(corpus, train, order)?, 4, 1)?;
//! assert_eq!(batches.get(0)?.tokens.len(), 4 * 65);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod cache;
mod corpus;
mod counted;
mod error;
mod files;
mod hub;
mod indexed;
mod inputs;
mod marked;
mod migration;
mod preprocess;
mod printable;
mod progress;
mod prompts;
mod provenance;
mod sample;
mod samples;
mod split;
mod text;
mod tokenizer;

pub use cache::cache_folder;
pub use corpus::Corpus;
pub use counted::counted;
pub use error::{Error, Result};
pub use hub::Hub;
pub use inputs::Inputs;
pub use migration::earlier_corpora;
pub use preprocess::{Preprocess, Written};
pub use printable::printable;
pub use prompts::{PromptForm, Prompter, Question, Style, Turn};
pub use sample::{MicroBatch, Sample};
pub use samples::{
    MicroBatches, Misfits, Overlong, Packing, SampleOrder, Samples, weights_by_documents,
};
pub use split::{HoldOut, Split, split};
pub use text::{Fields, Names, Side, decode_text, is_pipe, read_text};
pub use tokenizer::{
    CONVENTION_FILES, Conventions, GENERATION_CONFIG, MODEL_CONFIG, Tokenizer, byte_alphabet,
};
