//! GPT-NeoX's `mmap` data format: token ids in a `.bin`, and their documents in an `.idx`.

mod index;
mod layout;
mod pair;
mod writer;

pub(crate) use layout::IGNORED_LABEL;
pub(crate) use pair::Pair;
pub(crate) use writer::PairWriter;
