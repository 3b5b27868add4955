//! Reading a `tokenizer.json`, less what the library would panic on.

use std::borrow::Cow;

use foldhash::HashMap;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::{
    DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer,
    TokenizerImpl,
};

/// Told the kind of model, the library does not make two more copies of it to find that out.
type BpePipeline = TokenizerImpl<
    BPE,
    NormalizerWrapper,
    PreTokenizerWrapper,
    PostProcessorWrapper,
    DecoderWrapper,
>;

/// What is checked of a BPE's file. As a [`Value`], Gemma's half a million merges would take
/// several times the memory of the tokenizer.
#[derive(Deserialize)]
struct BpeFile<'a> {
    #[serde(borrow)]
    model: Bpe<'a>,
    #[serde(default)]
    post_processor: Value,
}

#[derive(Deserialize)]
struct Bpe<'a> {
    continuing_subword_prefix: Option<String>,
    vocab: HashMap<String, u32>,
    #[serde(borrow)]
    merges: Vec<Merge<'a>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a merge is a pair of tokens")]
enum Merge<'a> {
    Pair(#[serde(borrow)] Cow<'a, str>, #[serde(borrow)] Cow<'a, str>),
    Line(#[serde(borrow)] Cow<'a, str>),
}

pub(super) fn parse(json: &str) -> Result<Tokenizer, String> {
    let mut pipeline = match serde_json::from_str(json) {
        Ok(BpeFile { model, post_processor }) => {
            check_merges(model)?;
            check_template(&post_processor)?;
            serde_json::from_str::<BpePipeline>(json).map_err(unusable)?.into()
        }
        Err(as_bpe) => parse_other(json, as_bpe)?,
    };
    // Both are meant for batches at inference, and would cut or fill documents.
    pipeline.with_padding(None).with_truncation(None).map_err(unusable)?;
    Ok(pipeline)
}

fn parse_other(json: &str, as_bpe: serde_json::Error) -> Result<Tokenizer, String> {
    let root: Value =
        serde_json::from_str(json).map_err(|error| format!("this is not JSON: {error}"))?;
    if !root["model"].is_object() {
        return Err("this is not a tokenizer.json: it has no \"model\" section \
                    (a GPT-2 vocab.json needs its merges.txt, as merge_file)"
            .into());
    } else if root["model"]["merges"].is_array() {
        return Err(unusable(as_bpe));
    }
    check_template(&root["post_processor"])?;
    Tokenizer::from_bytes(json).map_err(unusable)
}

pub(super) fn unusable(error: impl std::fmt::Display) -> String {
    format!("this is not a usable tokenizer.json: {error}")
}

fn check_merges(model: Bpe) -> Result<(), String> {
    let prefix_len = model.continuing_subword_prefix.map_or(0, |prefix| prefix.len());
    for merge in &model.merges {
        let halves = match merge {
            Merge::Pair(left, right) => Some((&**left, &**right)),
            Merge::Line(line) => line.split_once(' ').filter(|_| !line.starts_with("#version")),
        };
        // The library reports a line of any other shape itself.
        let Some((left, right)) = halves else { continue };
        let merged = right.get(prefix_len..).map(|right| [left, right].concat());
        if merged.is_none_or(|token| !model.vocab.contains_key(&token)) {
            return Err(format!(
                "merging {left:?} and {right:?} gives a token that is not in the vocabulary"
            ));
        }
    }
    Ok(())
}

fn check_template(processor: &Value) -> Result<(), String> {
    for piece in processor["single"].as_array().into_iter().flatten() {
        let token = piece["SpecialToken"]["id"].as_str();
        if token.is_some_and(|token| processor["special_tokens"].get(token).is_none())
            || piece["Sequence"]["id"] == "B"
        {
            return Err(format!("its post-processor has nothing to put for {piece}"));
        }
    }
    processor["processors"].as_array().into_iter().flatten().try_for_each(check_template)
}
