//! transformers' tokenizer classes. Those named after a model put rules of their own in place of
//! some in `tokenizer.json`.

use serde_json::Value;
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{ModelWrapper, NormalizerWrapper, PostProcessorWrapper};

use super::folder::Keys;
use super::gpt2::END_OF_TEXT;
use super::steps;

/// The name of [`Class::Generic`] in transformers 4 and 5.
pub(super) const GENERIC: &str = "PreTrainedTokenizerFast";

const QWEN2_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    /// Follows `tokenizer.json`.
    Generic,
    GptNeox,
    Gpt2,
    Llama,
    Qwen2,
    /// Has the rules that its `tokenizer.json` has, whatever `add_prefix_space` says.
    Gemma,
    /// Another model's, of which only `add_prefix_space` is known.
    Other,
}

impl Class {
    /// The class that `AutoTokenizer` picks, given the tokenizer's config and the model's.
    pub(super) fn of(config: &Keys, model: &Keys, pipeline: &tokenizers::Tokenizer) -> Self {
        let named = [config, model].into_iter().find_map(|it| it.get("tokenizer_class")?.as_str());
        let model_type = model.get("model_type").and_then(Value::as_str);
        let class = match (named.map(|name| name.trim_end_matches("Fast")), model_type) {
            // For these models, it passes over the class that the files name.
            (_, Some("mistral" | "phi3")) => Self::Generic,
            (_, Some("qwen2")) | (Some("Qwen2Tokenizer"), _) | (None, Some("qwen3")) => Self::Qwen2,
            (Some("GemmaTokenizer"), _)
            | (None, Some("gemma" | "gemma2" | "gemma3" | "gemma3_text")) => Self::Gemma,
            (Some("GPTNeoXTokenizer"), _) | (None, Some("gpt_neox")) => Self::GptNeox,
            (Some("GPT2Tokenizer" | "CodeGenTokenizer"), _) | (None, Some("gpt2")) => Self::Gpt2,
            (Some("LlamaTokenizer"), _) => Self::Llama,
            (Some("PreTrainedTokenizer" | "TokenizersBackend") | None, _) => Self::Generic,
            (Some(_), _) => Self::Other,
        };
        // Over a vocabulary of another kind, a class's rules would lose text.
        let is_bpe = matches!(pipeline.get_model(), ModelWrapper::BPE(_));
        match (class, is_bpe, steps::is_byte_level(pipeline)) {
            (Self::GptNeox | Self::Gpt2 | Self::Qwen2, true, true)
            | (Self::Llama | Self::Gemma, true, false)
            | (Self::Other, ..) => class,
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
            (Self::Llama | Self::Gemma, "unk_token") => Some("<unk>"),
            (Self::Qwen2, "eos_token" | "unk_token" | "pad_token") => Some(END_OF_TEXT),
            (Self::Gemma, "bos_token") => Some("<bos>"),
            (Self::Gemma, "eos_token") => Some("<eos>"),
            (Self::Gemma, "pad_token") => Some("<pad>"),
            _ => None,
        }
    }

    /// Gives GPT-2's pipeline the rules for splitting text that the class's `vocab.json` and
    /// `merges.txt` were made with.
    pub(super) fn split_bare(self, pipeline: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        if self == Self::Other {
            return Err(
                "the rules of its `tokenizer_class` are not in vocab.json and merges.txt; \
                        save the tokenizer again with transformers, which writes a tokenizer.json"
                    .into(),
            );
        } else if self == Self::Qwen2 {
            let split = steps::split_bytes(QWEN2_PATTERN)?;
            pipeline.with_normalizer(Some(NFC))?.with_pre_tokenizer(Some(split));
        }
        Ok(())
    }

    pub(super) fn apply(
        self,
        config: &Keys,
        pipeline: &mut tokenizers::Tokenizer,
    ) -> tokenizers::Result<()> {
        let flag = |key| config.get(key).and_then(Value::as_bool);
        match (self, flag("add_prefix_space")) {
            (Self::Generic | Self::Gemma, _) | (Self::Other, None) => {}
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
    pipeline
        .with_normalizer(None::<NormalizerWrapper>)?
        .with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)))
        .with_decoder(Some(steps::piece_decoder(prefix_space)?));
    Ok(())
}
