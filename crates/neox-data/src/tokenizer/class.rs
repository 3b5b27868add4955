//! transformers' tokenizer classes. Those named after a model put rules of their own in place of
//! some in `tokenizer.json`.

use serde_json::{Value, json};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper};

use super::folder::Keys;
use super::gpt2::END_OF_TEXT;
use super::steps;

/// The name of [`Class::Generic`] in transformers 4 and 5.
pub(super) const GENERIC: &str = "PreTrainedTokenizerFast";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    /// Follows `tokenizer.json`.
    Generic,
    GptNeox,
    Gpt2,
    Llama,
    /// Another model's, of which only `add_prefix_space` is known.
    Other,
}

impl Class {
    /// The class that `AutoTokenizer` picks, given the tokenizer's config and the model's.
    pub(super) fn of(config: &Keys, model: &Keys, pipeline: &tokenizers::Tokenizer) -> Self {
        let named = [config, model].into_iter().find_map(|it| it.get("tokenizer_class")?.as_str());
        let model_type = model.get("model_type").and_then(Value::as_str);
        let class = match (named.map(|name| name.trim_end_matches("Fast")), model_type) {
            (Some("GPTNeoXTokenizer"), _) | (None, Some("gpt_neox")) => Self::GptNeox,
            (Some("GPT2Tokenizer" | "CodeGenTokenizer"), _) | (None, Some("gpt2")) => Self::Gpt2,
            (Some("LlamaTokenizer"), _) => Self::Llama,
            (Some("PreTrainedTokenizer" | "TokenizersBackend") | None, _) => Self::Generic,
            (Some(_), _) => Self::Other,
        };
        // Over a vocabulary of another kind, a class's rules would lose text.
        let is_bpe = matches!(pipeline.get_model(), ModelWrapper::BPE(_));
        match (class, is_bpe, steps::is_byte_level(pipeline)) {
            (Self::GptNeox | Self::Gpt2, true, true) | (Self::Llama, true, false) => class,
            (Self::Other, ..) => class,
            _ => Self::Generic,
        }
    }

    /// The token that has `role` unless a file says otherwise.
    pub(super) fn default_token(self, role: &str) -> Option<&'static str> {
        match (self, role) {
            (Self::GptNeox | Self::Gpt2, "bos_token" | "eos_token" | "unk_token") => {
                Some(END_OF_TEXT)
            }
            (Self::GptNeox, "pad_token") => Some("<|padding|>"),
            (Self::Llama, "bos_token") => Some("<s>"),
            (Self::Llama, "eos_token") => Some("</s>"),
            (Self::Llama, "unk_token") => Some("<unk>"),
            _ => None,
        }
    }

    pub(super) fn apply(
        self,
        config: &Keys,
        pipeline: &mut tokenizers::Tokenizer,
    ) -> tokenizers::Result<()> {
        let flag = |key| config.get(key).and_then(Value::as_bool);
        match (self, flag("add_prefix_space")) {
            (Self::Generic, _) | (Self::Other, None) => {}
            (Self::Llama, space) => {
                sentencepiece(pipeline, space.unwrap_or(true), flag("legacy") == Some(true))?;
            }
            // After a step that splits, such as SmolLM2's digits, each piece would get a space.
            (Self::GptNeox | Self::Gpt2, Some(true)) => {
                pipeline.with_pre_tokenizer(Some(ByteLevel::default()));
            }
            (_, space) => steps::set_prefix_space(pipeline, space.unwrap_or(false))?,
        }
        if self == Self::GptNeox {
            if pipeline.get_normalizer().is_none() {
                pipeline.with_normalizer(Some(NFC))?;
            }
            if steps::frame(pipeline)? != steps::Frame::default() {
                pipeline.with_post_processor(None::<PostProcessorWrapper>);
            }
        }
        Ok(())
    }
}

/// With `legacy`, the text after each special token starts with a space too.
fn sentencepiece(
    pipeline: &mut tokenizers::Tokenizer,
    prefix_space: bool,
    legacy: bool,
) -> tokenizers::Result<()> {
    let scheme = match (prefix_space, legacy) {
        (false, _) => PrependScheme::Never,
        (true, false) => PrependScheme::First,
        (true, true) => PrependScheme::Always,
    };
    let decoder: DecoderWrapper =
        serde_json::from_value(json!({ "type": "Sequence", "decoders": [
            { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
            { "type": "ByteFallback" },
            { "type": "Fuse" },
            { "type": "Strip", "content": " ", "start": u8::from(prefix_space), "stop": 0 },
        ]}))?;
    pipeline
        .with_normalizer(None::<NormalizerWrapper>)?
        .with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)))
        .with_decoder(Some(decoder));
    Ok(())
}
