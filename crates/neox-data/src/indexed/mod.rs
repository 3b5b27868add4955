//! GPT-NeoX's memory-mapped data format: token ids in a `.bin`, and their documents in an `.idx`.

mod corpus;
mod layout;
mod writer;

pub use corpus::Corpus;
pub(crate) use writer::PairWriter;
