//! Loading and checking a `tokenizer.json`.

use serde_json::Value;

/// GPT-NeoX's end-of-document token, then those of Llama 3 and of SentencePiece models.
const EOD_TOKENS: [&str; 3] = [super::gpt2::END_OF_TEXT, "<|end_of_text|>", "</s>"];
/// Far above any real vocabulary. Saving a tokenizer visits every id up to its largest.
const MAX_VOCAB_SIZE: usize = 1 << 24;

/// A tokenizer with a learned vocabulary.
pub(super) struct Trained {
    pub pipeline: tokenizers::Tokenizer,
    /// As the library writes it, so that equal tokenizers have equal text.
    pub json: String,
    pub vocab_size: usize,
    pub eod: u32,
    pub conventions: super::Conventions,
}

impl Trained {
    pub(super) fn parse(json: &str) -> Result<Self, String> {
        check_model(json)?;
        let unusable = |error| format!("this is not a usable tokenizer.json: {error}");
        let mut pipeline = tokenizers::Tokenizer::from_bytes(json).map_err(unusable)?;
        // Both are meant for batches at inference, and would cut or fill documents.
        pipeline.with_padding(None).with_truncation(None).map_err(unusable)?;

        let largest = pipeline.get_vocab(true).into_values().max().unwrap_or(0) as usize;
        if largest >= MAX_VOCAB_SIZE {
            return Err(format!("token id {largest} is over the limit of {MAX_VOCAB_SIZE} ids"));
        }
        let eod =
            EOD_TOKENS.iter().find_map(|token| pipeline.token_to_id(token)).ok_or_else(|| {
                format!("there is no end-of-document token: none of {}", EOD_TOKENS.join(", "))
            })?;
        let json = pipeline.to_string(false).map_err(unusable)?;
        Ok(Self { pipeline, json, vocab_size: largest + 1, eod, conventions: Default::default() })
    }

    /// Decoding a token alone would not do: it may be part of a character.
    pub(super) fn byte_lengths(&self) -> tokenizers::Result<Vec<u32>> {
        let pipeline = &self.pipeline;
        let added = pipeline.get_added_tokens_decoder();
        let is_byte_level = serde_json::to_string(&pipeline.get_decoder())?.contains("ByteLevel");
        // Decoders treat the first token apart, so each is measured after another.
        let lead = pipeline.decode(&[self.eod], false)?.len();
        let length = |id| {
            let token = pipeline.id_to_token(id).unwrap_or_default();
            Ok(match added.get(&id) {
                _ if id == self.eod => 0,
                Some(added) if added.special => 0,
                Some(added) => added.content.len(),
                None if is_byte_level => token.chars().count(),
                None if token.len() == "<0xFF>".len() && token.starts_with("<0x") => 1,
                None => pipeline.decode(&[self.eod, id], false)?.len().saturating_sub(lead),
            } as u32)
        };
        (0..self.vocab_size as u32).map(length).collect()
    }
}

/// Catches a `vocab.json` given in place of a tokenizer, and merges that lead out of the
/// vocabulary, on which the library can panic.
fn check_model(json: &str) -> Result<(), String> {
    let root: Value =
        serde_json::from_str(json).map_err(|error| format!("this is not JSON: {error}"))?;
    let model = &root["model"];
    if !model.is_object() {
        return Err("this is not a tokenizer.json: it has no \"model\" section \
                    (a GPT-2 vocab.json needs its merges.txt, as merge_file)"
            .into());
    }
    let prefix_len = model["continuing_subword_prefix"].as_str().map_or(0, str::len);
    for merge in model["merges"].as_array().into_iter().flatten() {
        let halves = match merge.as_str() {
            Some(line) => line.split_once(' ').filter(|_| !line.starts_with("#version")),
            None => merge[0].as_str().zip(merge[1].as_str()),
        };
        // The library reports a merge of any other shape itself.
        let Some((left, right)) = halves else {
            continue;
        };
        let merged = right.get(prefix_len..).map(|right| [left, right].concat());
        if merged.is_none_or(|token| model["vocab"].get(token).is_none()) {
            return Err(format!("the merge {merge} gives a token that is not in the vocabulary"));
        }
    }
    Ok(())
}
