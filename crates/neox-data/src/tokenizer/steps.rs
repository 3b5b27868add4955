//! A pipeline's steps around its model: how they split a text, and the space and tokens they add.

use serde_json::{Value, json};
use tokenizers::pre_tokenizers;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::processors::template::{Piece, Sequence, SpecialToken, TemplateProcessing};
use tokenizers::{
    DecoderWrapper, Encoding, NormalizerWrapper, PreTokenizerWrapper, Result, Token, Tokenizer,
};

/// The tokens that a post-processor adds to every text.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Frame {
    pub before: Vec<u32>,
    pub after: Vec<u32>,
}

pub(super) fn frame(pipeline: &Tokenizer) -> Result<Frame> {
    const TEXT: u32 = u32::MAX;
    let text = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
    let framed = pipeline.post_process(text, None, true)?;
    match framed.get_ids().split(|&id| id == TEXT).collect::<Vec<_>>()[..] {
        [before, after] => Ok(Frame { before: before.into(), after: after.into() }),
        _ => Err("its post-processor does not give the text once".into()),
    }
}

/// Makes the post-processor add these tokens of the vocabulary, and no others.
pub(super) fn set_frame(pipeline: &mut Tokenizer, [bos, eos]: [Option<&str>; 2]) -> Result<()> {
    let piece = |token: &str| Piece::SpecialToken { id: token.to_owned(), type_id: 0 };
    let text = Piece::Sequence { id: Sequence::A, type_id: 0 };
    let single: Vec<_> =
        [bos.map(piece), Some(text), eos.map(piece)].into_iter().flatten().collect();
    let known = |token: &str| Some(SpecialToken::from((token, pipeline.token_to_id(token)?)));
    let tokens: Vec<_> = [bos, eos].into_iter().flatten().filter_map(known).collect();
    let single = serde_json::from_value(serde_json::to_value(single)?)?;
    let template = TemplateProcessing::builder().single(single).special_tokens(tokens).build()?;
    pipeline.with_post_processor(Some(template));
    Ok(())
}

/// Cuts a text into the matches of `pattern`, and spells those in bytes.
pub(super) fn split_bytes(pattern: &str) -> Result<PreTokenizerWrapper> {
    Ok(serde_json::from_value(json!({ "type": "Sequence", "pretokenizers": [
        { "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false },
        { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false },
    ]}))?)
}

/// Turns SentencePiece's pieces into text, less the space that was put before it, if one was.
pub(super) fn piece_decoder(prefix_space: bool) -> Result<DecoderWrapper> {
    Ok(serde_json::from_value(json!({ "type": "Sequence", "decoders": [
        { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
        { "type": "ByteFallback" },
        { "type": "Fuse" },
        { "type": "Strip", "content": " ", "start": u8::from(prefix_space), "stop": 0 },
    ]}))?)
}

pub(super) fn is_byte_level(pipeline: &Tokenizer) -> bool {
    steps(&json!(pipeline.get_pre_tokenizer())).iter().any(|step| step["type"] == "ByteLevel")
}

pub(super) fn has_prefix_space(pipeline: &Tokenizer) -> bool {
    let adds = |step: &Value| match step["type"].as_str() {
        Some("ByteLevel") => step["add_prefix_space"] == true,
        Some("Metaspace") => step["prepend_scheme"] != "never",
        kind => kind == Some("Prepend"),
    };
    let parts = [json!(pipeline.get_normalizer()), json!(pipeline.get_pre_tokenizer())];
    parts.iter().flat_map(steps).any(adds)
}

/// Moves the space from before each stretch between added tokens to before the whole text.
pub(super) fn space_first_only(pipeline: &mut Tokenizer) -> Result<()> {
    if has_prefix_space(pipeline) {
        set_prefix_space(pipeline, false)?;
        let splits = pipeline.get_pre_tokenizer().cloned();
        pipeline.with_pre_tokenizer(Some(Metaspace::new('▁', PrependScheme::First, false)));
        split_further(pipeline, splits);
    }
    Ok(())
}

/// Puts `splits` after the pipeline's own pre-tokenizer.
pub(super) fn split_further(pipeline: &mut Tokenizer, splits: Option<PreTokenizerWrapper>) {
    if let Some(splits) = splits {
        let steps = pipeline.get_pre_tokenizer().cloned().into_iter().chain([splits]).collect();
        pipeline.with_pre_tokenizer(Some(pre_tokenizers::sequence::Sequence::new(steps)));
    }
}

pub(super) fn set_prefix_space(pipeline: &mut Tokenizer, on: bool) -> Result<()> {
    if has_prefix_space(pipeline) == on {
        return Ok(());
    }
    let mut parts = [json!(pipeline.get_normalizer()), json!(pipeline.get_pre_tokenizer())];
    parts.iter_mut().for_each(|part| switch(part, on));
    let [normalizer, pre_tokenizer] = parts;
    pipeline
        .with_normalizer(serde_json::from_value::<Option<NormalizerWrapper>>(normalizer)?)?
        .with_pre_tokenizer(serde_json::from_value::<Option<PreTokenizerWrapper>>(pre_tokenizer)?);
    Ok(())
}

fn switch(step: &mut Value, on: bool) {
    match step["type"].as_str() {
        Some("ByteLevel") => step["add_prefix_space"] = on.into(),
        Some("Metaspace") => step["prepend_scheme"] = if on { "always" } else { "never" }.into(),
        // Only reached to take the space away, since this step always adds it.
        Some("Prepend") => *step = json!({ "type": "Sequence", "normalizers": [] }),
        Some("Sequence") => {
            let lists = step.as_object_mut().into_iter().flat_map(|keys| keys.values_mut());
            lists.filter_map(Value::as_array_mut).flatten().for_each(|step| switch(step, on));
        }
        _ => {}
    }
}

/// A normalizer or pre-tokenizer as a flat list.
fn steps(part: &Value) -> Vec<&Value> {
    match part["normalizers"].as_array().or(part["pretokenizers"].as_array()) {
        Some(sequence) => sequence.iter().flat_map(steps).collect(),
        None => vec![part],
    }
}
