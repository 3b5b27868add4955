//! A pipeline of the `tokenizers` library, with its end tokens.

use std::sync::OnceLock;

use super::conventions::{self, Conventions};
use super::definition::unusable;
use super::steps::{self, Frame};

/// GPT-NeoX's end-of-document token, then those of Llama 3 and of SentencePiece models.
const USUAL_ENDS: [&str; 3] = [super::gpt2::END_OF_TEXT, "<|end_of_text|>", "</s>"];
/// Far above any real vocabulary. Saving a tokenizer visits every id up to its largest.
const MAX_VOCAB_SIZE: usize = 1 << 24;

/// A tokenizer with a learned vocabulary.
#[derive(Clone)]
pub(super) struct Trained {
    pub pipeline: tokenizers::Tokenizer,
    /// As the library writes it, so that equal tokenizers have equal text.
    pub json: String,
    pub vocab_size: usize,
    pub frame: Frame,
    pub eod: u32,
    /// Every id that ends a text, `eod` among them.
    pub ends: Vec<u32>,
    /// The pipeline less the space that it puts before a text, if it puts one.
    unspaced: OnceLock<Option<tokenizers::Tokenizer>>,
}

/// The token that ends a document where nothing names one.
pub(super) fn usual_end(pipeline: &tokenizers::Tokenizer) -> Option<u32> {
    USUAL_ENDS.iter().find_map(|token| pipeline.token_to_id(token))
}

impl Trained {
    pub(super) fn new(
        pipeline: tokenizers::Tokenizer,
        conventions: &Conventions,
    ) -> Result<Self, String> {
        let largest = pipeline.get_vocab(true).into_values().max().unwrap_or(0) as usize;
        if largest >= MAX_VOCAB_SIZE {
            return Err(format!("token id {largest} is over the limit of {MAX_VOCAB_SIZE} ids"));
        }
        let frame = steps::frame(&pipeline).map_err(unusable)?;
        if let Some(id) = frame.before.iter().chain(&frame.after).find(|&&id| id as usize > largest)
        {
            return Err(format!("its post-processor adds id {id}, which no token has"));
        }
        let (eod, ends) = end_tokens(&pipeline, conventions, largest + 1).ok_or_else(|| {
            let usual = USUAL_ENDS.join(", ");
            format!(
                "there is no end-of-document token: none of {usual}, \
                 and no `eos_token` in a tokenizer_config.json beside it"
            )
        })?;
        let json = pipeline.to_string(false).map_err(unusable)?;
        let (vocab_size, unspaced) = (largest + 1, OnceLock::new());
        Ok(Self { pipeline, json, vocab_size, frame, eod, ends, unspaced })
    }

    pub(super) fn is_special(&self, id: u32) -> bool {
        added(&self.pipeline, id).is_some_and(|token| token.special)
    }

    pub(super) fn encode(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        Ok(self.pipeline.encode_fast(text, false)?.get_ids().to_vec())
    }

    /// The ids of `text` where it follows other text, so with no space put before it.
    pub(super) fn encode_continuation(&self, text: &str) -> tokenizers::Result<Vec<u32>> {
        let unspaced = self.unspaced.get_or_init(|| {
            let mut copy =
                steps::has_prefix_space(&self.pipeline).then(|| self.pipeline.clone())?;
            steps::set_prefix_space(&mut copy, false).expect("the library reads its own steps");
            Some(copy)
        });
        let spaced = self.encode(text)?;
        let Some(unspaced) = unspaced else { return Ok(spaced) };
        let mut ids = unspaced.encode_fast(text, false)?.get_ids().to_vec();
        // A text starts afresh after an added token, and there the space is right.
        let first_added =
            |ids: &[u32]| ids.iter().position(|&id| added(&self.pipeline, id).is_some());
        if let Some((ours, theirs)) = first_added(&ids).zip(first_added(&spaced))
            && ids[ours] == spaced[theirs]
        {
            ids.splice(ours.., spaced[theirs..].iter().copied());
        }
        Ok(ids)
    }

    /// Decoding a token alone would not do: it may be part of a character.
    pub(super) fn byte_lengths(&self) -> tokenizers::Result<Vec<u32>> {
        let pipeline = &self.pipeline;
        let is_byte_level = serde_json::to_string(&pipeline.get_decoder())?.contains("ByteLevel");
        // Decoders treat the first token apart, so each is measured after another.
        let lead = pipeline.decode(&[self.eod], false)?.len();
        let length = |id| {
            let token = pipeline.id_to_token(id).unwrap_or_default();
            Ok(match added(pipeline, id) {
                _ if id == self.eod => 0,
                Some(added) if added.special => 0,
                // Gemma's runs of spaces are added tokens that are spelt with `▁`, as pieces are.
                Some(added) if is_byte_level || !added.content.contains('▁') => {
                    added.content.len()
                }
                None if is_byte_level => token.chars().count(),
                None if token.len() == "<0xFF>".len() && token.starts_with("<0x") => 1,
                _ => pipeline.decode(&[self.eod, id], false)?.len().saturating_sub(lead),
            } as u32)
        };
        (0..self.vocab_size as u32).map(length).collect()
    }
}

pub(super) fn added(pipeline: &tokenizers::Tokenizer, id: u32) -> Option<&tokenizers::AddedToken> {
    pipeline.get_added_vocabulary().get_added_tokens_decoder().get(&id)
}

/// The token that training ends a text with, and all that generation stops at.
///
/// The tokenizer's `eos_token` comes first, as it does in transformers' trainers: a model's
/// `eos_token_id` is often a default that nobody set, and then names a piece of text.
fn end_tokens(
    pipeline: &tokenizers::Tokenizer,
    conventions: &Conventions,
    vocab_size: usize,
) -> Option<(u32, Vec<u32>)> {
    let named =
        conventions.get("eos_token").and_then(|token| pipeline.token_to_id(token.as_str()?));
    let (mut ends, usual) = (conventions::end_ids(conventions, vocab_size), usual_end(pipeline));
    let is_mark = |id: &u32| Some(*id) == usual || added(pipeline, *id).is_some();
    let eod = named.or(ends.iter().copied().find(is_mark)).or(usual).or(ends.first().copied())?;
    if ends.is_empty() {
        ends.extend(usual);
    }
    if !ends.contains(&eod) {
        ends.insert(0, eod);
    }
    Some((eod, ends))
}
