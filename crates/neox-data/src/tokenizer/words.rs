//! Encoding a corpus, which remembers the ids of the words that it has met.
//!
//! The library spends most of its time on splitting text and tracking offsets, whether or not it
//! has seen a word before. GPT-2's pattern never joins whitespace to what comes before it, so
//! under it a text's ids are those of its words, one after another.

use foldhash::HashMap;
use tokenizers::{ModelWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::Tokenizer;
use super::byte_level::ByteLevel;
use crate::Result;

/// About 12 MB a thread. Once it is full it is emptied, and the common words soon return.
const MAX_WORDS: usize = 1 << 17;
/// A longer word seldom comes twice.
const MAX_WORD_LEN: usize = 64;

/// One thread's encoder. It gives the ids of a text itself, with no tokens around them.
pub(crate) struct Encoder<'a> {
    pub(super) tokenizer: &'a Tokenizer,
    /// Absent if the tokenizer's ids can depend on more than one word.
    by_word: Option<ByteLevel<'a>>,
    known: HashMap<Box<str>, Box<[u32]>>,
}

impl<'a> Encoder<'a> {
    pub(crate) fn new(tokenizer: &'a Tokenizer) -> Self {
        let pipeline = tokenizer.trained.as_ref().map(|trained| &trained.pipeline);
        let by_word = pipeline.filter(|it| goes_by_word(it)).and_then(ByteLevel::new);
        Self { tokenizer, by_word, known: HashMap::default() }
    }

    pub(super) fn encode(&mut self, text: &str) -> Result<Vec<u32>> {
        let Self { tokenizer, by_word: Some(by_word), known } = self else {
            return self.tokenizer.encode_bare(text);
        };
        let mut ids = Vec::with_capacity(text.len() / 4);
        for word in words(text) {
            if let Some(found) = known.get(word) {
                ids.extend_from_slice(found);
                continue;
            }
            let new = by_word.encode(word).map_or_else(|| tokenizer.encode_bare(word), Ok)?;
            ids.extend_from_slice(&new);
            if word.len() <= MAX_WORD_LEN {
                if known.len() == MAX_WORDS {
                    known.clear();
                }
                known.insert(word.into(), new.into());
            }
        }
        Ok(ids)
    }
}

/// Whether no step of the tokenizer reaches over the start of a word.
fn goes_by_word(pipeline: &tokenizers::Tokenizer) -> bool {
    let is_one_word = |token: &tokenizers::AddedToken| {
        !(token.lstrip || token.rstrip || token.single_word) && words(&token.content).count() == 1
    };
    matches!(pipeline.get_normalizer(), None | Some(NormalizerWrapper::NFC(_)))
        && matches!(
            pipeline.get_pre_tokenizer(),
            Some(PreTokenizerWrapper::ByteLevel(split)) if split.use_regex && !split.add_prefix_space
        )
        && matches!(pipeline.get_model(), ModelWrapper::BPE(model) if model.dropout.is_none())
        && pipeline.get_added_tokens_decoder().values().all(is_one_word)
}

/// `text`, cut before each space or newline that does not follow whitespace.
fn words(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let starts_word = |&at: &usize| {
            matches!(text.as_bytes()[at], b' ' | b'\n')
                && !text[..at].ends_with(char::is_whitespace)
        };
        let word;
        (word, text) = text.split_at((1..text.len()).find(starts_word).unwrap_or(text.len()));
        (!word.is_empty()).then_some(word)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_takes_all_the_whitespace_before_it() {
        let cut: Vec<_> = words(" a,  é\n\tb\u{a0} c \n").collect();
        assert_eq!(cut, [" a,", "  é", "\n\tb\u{a0} c", " \n"]);
    }
}
