//! The parts of SentencePiece's `.model` file that decide a text's ids.

use std::io::Read;
use std::path::Path;

use foldhash::HashSet;
use prost::{Enumeration, Message};

use crate::{Error, Result, files};

/// The largest models have about 5 MB.
const MAX_FILE_LEN: u64 = 64 << 20;
/// In bytes. SentencePiece's trainer stops at 512 characters.
const MAX_PIECE_LEN: usize = 4 * 512;

#[derive(Message)]
pub(super) struct ModelProto {
    #[prost(message, repeated, tag = "1")]
    pub pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    trainer: Option<TrainerSpec>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<NormalizerSpec>,
}

#[derive(Message)]
pub(super) struct Piece {
    #[prost(string, tag = "1")]
    pub text: String,
    #[prost(float, tag = "2")]
    pub score: f32,
    #[prost(enumeration = "Kind", optional, tag = "3")]
    kind: Option<i32>,
}

/// As in every enumeration of the format, the first is the default.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub(super) enum Kind {
    Normal = 1,
    Unknown = 2,
    /// Such as `<s>`. No text gives it.
    Control = 3,
    /// Taken whole wherever a text has it.
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

#[derive(Message)]
pub(super) struct TrainerSpec {
    #[prost(enumeration = "Algorithm", optional, tag = "3")]
    algorithm: Option<i32>,
    #[prost(bool, tag = "24")]
    pub treat_whitespace_as_suffix: bool,
    #[prost(bool, tag = "35")]
    pub byte_fallback: bool,
    #[prost(string, optional, tag = "46", default = "<s>")]
    bos_piece: Option<String>,
    #[prost(string, optional, tag = "47", default = "</s>")]
    eos_piece: Option<String>,
    #[prost(string, optional, tag = "48", default = "<pad>")]
    pad_piece: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub(super) enum Algorithm {
    Unigram = 1,
    Bpe = 2,
    Word = 3,
    Char = 4,
}

#[derive(Message)]
pub(super) struct NormalizerSpec {
    #[prost(bytes = "vec", tag = "2")]
    pub precompiled_charsmap: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    remove_extra_whitespaces: Option<bool>,
    #[prost(bool, optional, tag = "5", default = "true")]
    escape_whitespaces: Option<bool>,
}

/// A whole and sound model.
pub(super) struct Spec {
    pub pieces: Vec<Piece>,
    pub unknown: usize,
    pub trainer: TrainerSpec,
    pub normalizer: NormalizerSpec,
}

impl Spec {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let refuse = |cause: String| {
            Error::file(path, format!("this is not a usable SentencePiece model: {cause}"))
        };
        let (mut file, len) = files::open(path)?;
        if len > MAX_FILE_LEN {
            return Err(refuse(format!("it has over {} MiB", MAX_FILE_LEN >> 20)));
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map_err(Error::reading(path))?;
        let model = ModelProto::decode(&bytes[..]).map_err(|error| error.to_string());
        model
            .and_then(Self::checked)
            .map_err(|cause| refuse(mistake(&bytes).map_or(cause, str::to_owned)))
    }

    fn checked(ModelProto { pieces, trainer, normalizer }: ModelProto) -> Result<Self, String> {
        // These two follow the pieces, and a file that ends between fields still parses.
        let (trainer, normalizer) = trainer.zip(normalizer).ok_or("it is empty or cut short")?;
        let mut seen = HashSet::default();
        for (id, Piece { text, score, .. }) in pieces.iter().enumerate() {
            if !(1..=MAX_PIECE_LEN).contains(&text.len()) {
                return Err(format!("piece {id} has {} bytes", text.len()));
            } else if !score.is_finite() {
                return Err(format!("piece {id} has the score {score}"));
            } else if !seen.insert(text) {
                return Err(format!("it has the piece {text:?} twice"));
            }
        }
        let unknown = pieces.iter().position(|piece| piece.kind() == Kind::Unknown);
        let unknown = unknown.ok_or("it has no piece for unknown text")?;
        Ok(Self { pieces, unknown, trainer, normalizer })
    }

    pub(super) fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &str> {
        self.pieces.iter().filter(move |piece| piece.kind() == kind).map(|piece| &*piece.text)
    }
}

/// What a file is, if it is one of those that get taken for a model.
fn mistake(bytes: &[u8]) -> Option<&'static str> {
    let known = [
        ("{", "it is JSON (a tokenizer.json needs tokenizer_type HFTokenizer)"),
        ("IQ== 0", "it has tiktoken's ranks, as Llama 3's does; use the model's tokenizer.json"),
        ("version https://git-lfs", "it is a Git LFS pointer; fetch the file with `git lfs pull`"),
    ];
    known.into_iter().find(|(start, _)| bytes.starts_with(start.as_bytes())).map(|(_, it)| it)
}
