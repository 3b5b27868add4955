//! GPT-NeoX's tokenizers, `.bin`/`.idx` files and sample order.
//!
//! Text goes through a [`Tokenizer`] into a [`Corpus`], [`split`] divides its documents, and
//! [`Samples`] packs one range of them in the order that GPT-NeoX would.
//!
//! ```
//! use std::sync::Arc;
//! use neox_data::{Corpus, SampleOrder, Samples, Tokenizer, split};
//!
//! # let folder = tempfile::tempdir()?;
//! # let (path, cache) = (folder.path().join("book.txt"), Some(folder.path()));
//! # std::fs::write(&path, "All work and no play.\n".repeat(1000))?;
//! let tokenizer = Tokenizer::bytes();
//! let corpus = Arc::new(Corpus::open_or_tokenize(&path, &tokenizer, cache)?);
//! let [train, _valid, _test] = split(corpus.documents(), [969.0, 30.0, 1.0]);
//! let vocab_size = tokenizer.vocab_size();
//! let order = SampleOrder { wanted: 400, seq_length: 64, seed: 1234, vocab_size };
//! let samples = Samples::new(corpus, train, order)?;
//! assert_eq!(samples.batch(0, 4)?.len(), 4 * 65);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod cache;
mod error;
mod files;
mod hub;
mod indexed;
mod preprocess;
mod progress;
mod samples;
mod shuffle;
mod split;
mod text;
mod tokenizer;

pub use cache::cache_folder;
pub use error::{Error, Result};
pub use hub::Hub;
pub use indexed::Corpus;
pub use preprocess::{Preprocess, Written};
pub use samples::{SampleOrder, Samples};
pub use split::split;
pub use tokenizer::Tokenizer;
