//! Text to token ids and back.

mod byte_level;
mod class;
mod conventions;
mod declared;
mod definition;
mod folder;
mod gpt2;
mod identity;
mod merges;
mod sentencepiece;
mod spans;
mod special;
mod steps;
mod tiktoken;
mod trained;
mod words;

use std::path::Path;

use crate::{Error, Hub, Result, text};
pub use byte_level::alphabet as byte_alphabet;
pub(crate) use conventions::{CHAT_TEMPLATE, PROMPT_FORM};
pub use conventions::{Conventions, GENERATION_CONFIG, MODEL_CONFIG};
use declared::Vocabulary;
pub use folder::CONVENTION_FILES;
use folder::Folder;
use sentencepiece::SentencePiece;
use steps::Frame;
use trained::Trained;
pub(crate) use words::Encoder;

/// GPT-NeoX's `CharLevelTokenizer` reports twice the ids that it gives.
const BYTE_VOCAB_SIZE: usize = 512;
const BYTE_EOD: u32 = 0;

/// UTF-8 bytes, or any tokenizer that the `tokenizers` library loads.
pub struct Tokenizer {
    /// `None` for bytes.
    trained: Option<Box<Trained>>,
    conventions: Conventions,
}

impl Tokenizer {
    /// GPT-NeoX's `CharLevelTokenizer`: an id a byte, a vocabulary of 512, and 0 to end a document.
    pub fn bytes() -> Self {
        Self { trained: None, conventions: Conventions::new() }
    }

    /// GPT-2's byte-level BPE, from its `vocab.json` and `merges.txt`. Under that name, the
    /// vocabulary is part of a model's folder, whose [other files](CONVENTION_FILES) count.
    pub fn from_gpt2_files(vocab: &Path, merges: &Path) -> Result<Self> {
        let json = gpt2::to_tokenizer_json(vocab, merges)?;
        Self::from_json(json, vocab, folder::VOCAB, Vocabulary::Bare)
    }

    /// A `tokenizer.json`, with any truncation or padding switched off. Under that name, it is
    /// part of a model's folder, whose [other files](CONVENTION_FILES) count.
    pub fn from_json_file(path: &Path) -> Result<Self> {
        Self::from_json(
            text::read_to_string(path)?,
            path,
            folder::DEFINITION,
            Vocabulary::Definition,
        )
    }

    /// GPT-NeoX's `SPMTokenizer`: the ids that SentencePiece gives with this `.model` file, so with
    /// no start token. No other file counts.
    pub fn from_sentencepiece_file(path: &Path) -> Result<Self> {
        let alone = SentencePiece::read(path)?.alone();
        let (pipeline, conventions) = alone.map_err(|cause| Error::file(path, cause))?;
        Self::new(pipeline, conventions).map_err(|cause| Error::file(path, cause))
    }

    /// The `tokenizer.model` in a model's folder, whose [other files](CONVENTION_FILES) count.
    pub fn from_sentencepiece_folder(folder: &Path) -> Result<Self> {
        let path = folder.join(folder::PIECES);
        let SentencePiece { mut pipeline, roles, symbols } = SentencePiece::read(&path)?;
        let vocabulary = Vocabulary::Pieces { roles, symbols };
        let conventions = declared::apply(&Folder(folder), vocabulary, &mut pipeline)?;
        Self::new(pipeline, conventions).map_err(|cause| Error::file(&path, cause))
    }

    /// GPT-NeoX's `TiktokenTokenizer`: one of OpenAI's encodings, such as `cl100k_base`.
    pub fn from_tiktoken(name: &str) -> Result<Self> {
        let pipeline =
            tiktoken::pipeline(name).map_err(|cause| Error::Invalid(cause.to_string()))?;
        Self::new(pipeline, Conventions::new()).map_err(Error::Invalid)
    }

    /// The tokenizer of a model on the Hugging Face hub, named `owner/model` or
    /// `owner/model@revision`.
    pub fn from_hub(hub: &Hub, name: &str) -> Result<Self> {
        let (repo, revision) = name.split_once('@').unwrap_or((name, "main"));
        let cached = hub.tokenizer_folder(repo, revision)?;
        let [definition, vocab] = [folder::DEFINITION, folder::VOCAB].map(|it| cached.join(it));
        if definition.is_file() {
            Self::from_json_file(&definition)
        } else if vocab.is_file() {
            Self::from_gpt2_files(&vocab, &cached.join(folder::MERGES))
        } else {
            Self::from_sentencepiece_folder(&cached)
        }
    }

    /// `origin` lies in a model's folder if it has its `usual_name`.
    fn from_json(json: String, origin: &Path, usual_name: &str, kind: Vocabulary) -> Result<Self> {
        let refuse = |cause| Error::file(origin, cause);
        let mut pipeline = definition::parse(&json).map_err(refuse)?;
        drop(json);
        let conventions = match origin.parent().filter(|_| origin.ends_with(usual_name)) {
            Some(parent) => declared::apply(&Folder(parent), kind, &mut pipeline)?,
            None => Conventions::new(),
        };
        Self::new(pipeline, conventions).map_err(refuse)
    }

    fn new(pipeline: tokenizers::Tokenizer, conventions: Conventions) -> Result<Self, String> {
        Ok(Self { trained: Some(Box::new(Trained::new(pipeline, &conventions)?)), conventions })
    }

    /// The ids of `text` as transformers gives them: with any tokens that the tokenizer itself puts
    /// around a text, but no end-of-document token beyond those.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let Frame { before, after } = self.frame();
        Ok([&before[..], &self.encode_bare(text)?, after].concat())
    }

    /// The ids of a text that is to be continued, so with none of the tokenizer's own after it.
    /// A start token that the text spells out, as a chat template's does, is not put in again.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let ids = self.encode_bare(text)?;
        Ok([self.lacking_start(&ids), &ids].concat())
    }

    /// The tokens to put before `ids`, which are none if the text has spelt out special ones.
    fn lacking_start(&self, ids: &[u32]) -> &[u32] {
        let start = &self.frame().before;
        let is_special = |&id: &u32| self.trained.as_ref().is_some_and(|it| it.is_special(id));
        if ids.starts_with(start) && start.iter().all(is_special) { &[] } else { start }
    }

    pub(crate) fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        let Some(trained) = &self.trained else { return Ok(text.bytes().map(u32::from).collect()) };
        trained.encode(text).map_err(cannot("tokenise the text"))
    }

    fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        let Some(trained) = &self.trained else { return self.encode_bare(text) };
        trained.encode_continuation(text).map_err(cannot("tokenise the text"))
    }

    fn frame(&self) -> &Frame {
        static NONE: Frame = Frame { before: Vec::new(), after: Vec::new() };
        self.trained.as_ref().map_or(&NONE, |trained| &trained.frame)
    }

    /// The text of `ids`, special tokens included. What is not UTF-8 becomes U+FFFD, and an id
    /// outside the vocabulary is an error.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let size = self.vocab_size();
        if let Some(id) = ids.iter().find(|&&id| id as usize >= size) {
            let cause = format!("token id {id} is outside the tokenizer's {size} entries");
            return Err(Error::Invalid(cause));
        }
        if let Some(trained) = &self.trained {
            return trained.pipeline.decode(ids, false).map_err(cannot("decode the tokens"));
        }
        // Ids from 256 up stand for no byte, and 0xff is never UTF-8.
        let bytes: Vec<u8> = ids.iter().map(|&id| id.try_into().unwrap_or(0xff)).collect();
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// How the vocabulary spells `id`, which may not be the text that it stands for.
    pub fn token(&self, id: u32) -> Option<String> {
        match &self.trained {
            // As a BPE that falls back on bytes spells them.
            None => u8::try_from(id).ok().map(|byte| match byte.is_ascii() {
                true => char::from(byte).to_string(),
                false => format!("<0x{byte:02X}>"),
            }),
            Some(trained) => match trained::added(&trained.pipeline, id) {
                Some(added) => Some(added.content.clone()),
                None => trained.pipeline.id_to_token(id),
            },
        }
    }

    /// For each id, the UTF-8 bytes of text that it stands for. Special tokens, such as the end of
    /// a document, stand for none.
    pub fn byte_lengths(&self) -> Result<Vec<u32>> {
        if let Some(trained) = &self.trained {
            return trained.byte_lengths().map_err(cannot("decode the vocabulary"));
        }
        let is_text = |id| id != BYTE_EOD && id <= u32::from(u8::MAX);
        Ok((0..BYTE_VOCAB_SIZE as u32).map(|id| is_text(id).into()).collect())
    }

    /// If the tokenizer puts a space before each text, the token that this space follows: its start
    /// token, or else the end of the document before. That space is no part of the text.
    pub fn adds_space_after(&self) -> Option<u32> {
        let trained = self.trained.as_ref().filter(|it| steps::has_prefix_space(&it.pipeline))?;
        Some(trained.frame.before.last().copied().unwrap_or(trained.eod))
    }

    /// One more than the largest id, added tokens included, before any padding of the model's.
    pub fn vocab_size(&self) -> usize {
        self.trained.as_ref().map_or(BYTE_VOCAB_SIZE, |trained| trained.vocab_size)
    }

    /// One more than the largest id that [`encode`](Self::encode) can give.
    pub fn id_limit(&self) -> usize {
        self.trained.as_ref().map_or(1 << u8::BITS, |trained| trained.vocab_size)
    }

    /// The id that training ends a document or an example with: the model's own end token, or else
    /// the first of `<|endoftext|>`, `<|end_of_text|>` and `</s>` that the vocabulary has.
    pub fn eod(&self) -> u32 {
        self.trained.as_ref().map_or(BYTE_EOD, |trained| trained.eod)
    }

    /// Every id at which generation stops: [`eod`](Self::eod), and the model's `eos_token_id`.
    pub fn end_tokens(&self) -> &[u32] {
        self.trained.as_ref().map_or(&[BYTE_EOD], |trained| &trained.ends)
    }

    /// What its model's files say that [`to_json`](Self::to_json) does not.
    pub fn conventions(&self) -> Conventions {
        // The rules of any other class are in the pipeline by now.
        let mut all = Conventions::from_iter([("tokenizer_class".into(), class::GENERIC.into())]);
        all.extend(self.conventions.clone());
        // Without this, transformers 4 takes the space out of a byte-level pipeline.
        if self.adds_space_after().is_some() {
            all.insert("add_prefix_space".into(), true.into());
        }
        all
    }

    /// The id of the token that the conventions give a role, such as `pad_token`.
    pub fn id_in_role(&self, role: &str) -> Option<u32> {
        let trained = self.trained.as_ref()?;
        trained.pipeline.token_to_id(self.conventions.get(role)?.as_str()?)
    }

    /// A `tokenizer.json` that loads as this tokenizer beside its [`conventions`](Self::conventions).
    /// The byte tokenizer has none.
    pub fn to_json(&self) -> Option<String> {
        self.trained.as_ref().map(|trained| trained.json.clone())
    }
}

fn cannot(action: &'static str) -> impl Fn(tokenizers::Error) -> Error {
    move |error| Error::Invalid(format!("cannot {action}: {error}"))
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter
            .debug_struct("Tokenizer")
            .field("vocab_size", &self.vocab_size())
            .field("eod", &self.eod())
            .finish_non_exhaustive()
    }
}
