//! Text to token ids and back.

mod byte_level;
mod conventions;
mod gpt2;
mod identity;
mod trained;
mod words;

use std::path::Path;

use sha2::{Digest, Sha256};

use crate::{Error, Hub, Result, text};
pub use conventions::{CONVENTION_FILES, Conventions};
use trained::Trained;
pub(crate) use words::Encoder;

/// GPT-NeoX's `CharLevelTokenizer` reports twice the ids that it gives.
const BYTE_VOCAB_SIZE: usize = 512;
const BYTE_EOD: u32 = 0;

/// UTF-8 bytes, or any tokenizer that the `tokenizers` library loads.
pub struct Tokenizer(Kind);

enum Kind {
    Bytes,
    Trained(Box<Trained>),
}

impl Tokenizer {
    /// GPT-NeoX's `CharLevelTokenizer`: an id a byte, a vocabulary of 512, and 0 to end a document.
    pub fn bytes() -> Self {
        Self(Kind::Bytes)
    }

    /// GPT-2's byte-level BPE, from its `vocab.json` and `merges.txt`.
    pub fn from_gpt2_files(vocab: &Path, merges: &Path) -> Result<Self> {
        Self::from_json(&gpt2::to_tokenizer_json(vocab, merges)?, vocab)
    }

    /// A `tokenizer.json`, with the [`Conventions`] beside it. Any truncation or padding that it
    /// sets is switched off.
    pub fn from_json_file(path: &Path) -> Result<Self> {
        Self::from_json(&text::read_to_string(path)?, path)
    }

    /// The `tokenizer.json` of a model on the Hugging Face hub, named `owner/model` or
    /// `owner/model@revision`. [`Hub::from_env`] lists the settings.
    pub fn from_hub(name: &str) -> Result<Self> {
        Self::from_hub_with(&Hub::from_env()?, name)
    }

    /// The same from `hub`, which may be [offline](Hub::offline).
    pub fn from_hub_with(hub: &Hub, name: &str) -> Result<Self> {
        let (repo, revision) = name.split_once('@').unwrap_or((name, "main"));
        Self::from_json_file(&hub.file(repo, revision, "tokenizer.json")?)
    }

    fn from_json(json: &str, origin: &Path) -> Result<Self> {
        let mut trained = Trained::parse(json).map_err(|cause| Error::file(origin, cause))?;
        trained.conventions =
            conventions::beside(origin, |token| trained.pipeline.token_to_id(token).is_some())?;
        Ok(Self(Kind::Trained(Box::new(trained))))
    }

    /// The ids of `text`, with no end-of-document token added. As in GPT-NeoX, a tokenizer that
    /// starts every text with a token of its own does so here.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, true)
    }

    /// `framing` is the tokens that the tokenizer itself puts around a whole text.
    fn encode_with(&self, text: &str, framing: bool) -> Result<Vec<u32>> {
        match &self.0 {
            Kind::Bytes => Ok(text.bytes().map(u32::from).collect()),
            Kind::Trained(trained) => match trained.pipeline.encode_fast(text, framing) {
                Ok(encoding) => Ok(encoding.get_ids().to_vec()),
                Err(error) => Err(Error::Invalid(format!("cannot tokenise the text: {error}"))),
            },
        }
    }

    /// The text of `ids`, special tokens included. What is not UTF-8 becomes U+FFFD, and an id
    /// outside the vocabulary is an error.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let size = self.vocab_size();
        if let Some(id) = ids.iter().find(|&&id| id as usize >= size) {
            let cause = format!("token id {id} is outside the tokenizer's {size} entries");
            return Err(Error::Invalid(cause));
        }
        match &self.0 {
            Kind::Bytes => {
                // Ids from 256 up stand for no byte, and 0xff is never UTF-8.
                let bytes: Vec<u8> = ids.iter().map(|&id| id.try_into().unwrap_or(0xff)).collect();
                Ok(String::from_utf8_lossy(&bytes).into_owned())
            }
            Kind::Trained(trained) => trained
                .pipeline
                .decode(ids, false)
                .map_err(|error| Error::Invalid(format!("cannot decode the tokens: {error}"))),
        }
    }

    /// For each id, the UTF-8 bytes of text that it stands for. Special tokens, such as the end of
    /// a document, stand for none.
    pub fn byte_lengths(&self) -> Result<Vec<u32>> {
        match &self.0 {
            Kind::Bytes => {
                let is_text = |id| id != BYTE_EOD && id <= u32::from(u8::MAX);
                Ok((0..BYTE_VOCAB_SIZE as u32).map(|id| is_text(id).into()).collect())
            }
            Kind::Trained(trained) => trained
                .byte_lengths()
                .map_err(|error| Error::Invalid(format!("cannot decode the vocabulary: {error}"))),
        }
    }

    /// One more than the largest id, added tokens included, before any padding of the model's.
    pub fn vocab_size(&self) -> usize {
        match &self.0 {
            Kind::Bytes => BYTE_VOCAB_SIZE,
            Kind::Trained(trained) => trained.vocab_size,
        }
    }

    /// One more than the largest id that [`encode`](Self::encode) can give.
    pub fn id_limit(&self) -> usize {
        match &self.0 {
            Kind::Bytes => 1 << u8::BITS,
            Kind::Trained(trained) => trained.vocab_size,
        }
    }

    /// The id that ends a document: that of the first of `<|endoftext|>`, `<|end_of_text|>` and
    /// `</s>` that the vocabulary has.
    pub fn eod(&self) -> u32 {
        match &self.0 {
            Kind::Bytes => BYTE_EOD,
            Kind::Trained(trained) => trained.eod,
        }
    }

    /// What its model's folder says of its special tokens and its chat template; often nothing.
    pub fn conventions(&self) -> Conventions {
        match &self.0 {
            Kind::Bytes => Conventions::new(),
            Kind::Trained(trained) => trained.conventions.clone(),
        }
    }

    /// The id of the token that the conventions give a role such as `eos_token`, or else
    /// [`eod`](Self::eod). A chat model ends its turns with a token of its own.
    pub fn id_in_role(&self, role: &str) -> u32 {
        let Kind::Trained(trained) = &self.0 else { return BYTE_EOD };
        let token = trained.conventions.get(role).and_then(|token| token.as_str());
        token.and_then(|token| trained.pipeline.token_to_id(token)).unwrap_or(trained.eod)
    }

    /// A hex digest of the vocabulary and the rules, whatever the file's name or spacing.
    pub fn fingerprint(&self) -> String {
        let definition = match &self.0 {
            Kind::Bytes => "bytes",
            Kind::Trained(trained) => &trained.json,
        };
        format!("{:x}", Sha256::digest(definition))
    }

    /// A `tokenizer.json` that loads as this tokenizer, with the same fingerprint. The byte
    /// tokenizer has none.
    pub fn to_json(&self) -> Result<Option<String>> {
        Ok(match &self.0 {
            Kind::Bytes => None,
            Kind::Trained(trained) => Some(trained.json.clone()),
        })
    }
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
