//! The two ways to name a tokenizer: one argument, or upstream's type and files.

use std::path::{Path, PathBuf};

use crate::reader::choose;
use crate::{Error, Tokenizer, expand_home};

const JSON_NAME: &str = "tokenizer.json";
/// tiktoken's `gpt2` is left out, because the hub has a model of that name with the same ids.
const TIKTOKEN_NAMES: [&str; 5] =
    ["r50k_base", "p50k_base", "p50k_edit", "cl100k_base", "o200k_base"];

/// The values of `tokenizer_type`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    #[default]
    Gpt2,
    Json,
    Pretrained,
    Bytes,
    SentencePiece,
    Tiktoken,
}

impl Kind {
    pub(crate) fn names() -> [(&'static str, Self); 6] {
        [Self::Gpt2, Self::Json, Self::Pretrained, Self::Bytes, Self::SentencePiece, Self::Tiktoken]
            .map(|kind| (kind.name(), kind))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Gpt2 => "GPT2BPETokenizer",
            Self::Json => "HFTokenizer",
            Self::Pretrained => "HFGPT2Tokenizer",
            Self::Bytes => "CharLevelTokenizer",
            Self::SentencePiece => "SPMTokenizer",
            Self::Tiktoken => "TiktokenTokenizer",
        }
    }

    pub(crate) fn with_files(
        self,
        vocab: Option<PathBuf>,
        merges: Option<PathBuf>,
    ) -> Result<Tokenizer, Lacking> {
        Ok(match self {
            Self::Gpt2 => Tokenizer::Gpt2 {
                vocab: vocab.ok_or(Lacking::Vocab)?,
                merges: merges.ok_or(Lacking::Merges)?,
            },
            Self::Json => Tokenizer::Json(vocab.ok_or(Lacking::Vocab)?),
            // Upstream hands `vocab_file` to transformers' `from_pretrained`.
            Self::Pretrained => match vocab {
                Some(name) => Tokenizer::from_arg(&name.to_string_lossy()),
                None => Tokenizer::Hub("gpt2".to_owned()),
            },
            Self::Bytes => Tokenizer::Bytes,
            Self::SentencePiece => Tokenizer::SentencePiece(vocab.ok_or(Lacking::Vocab)?),
            Self::Tiktoken => {
                Tokenizer::Tiktoken(vocab.ok_or(Lacking::Vocab)?.to_string_lossy().into())
            }
        })
    }
}

/// A file that a kind of tokenizer needs and was not given.
pub(crate) enum Lacking {
    Vocab,
    Merges,
}

impl Tokenizer {
    /// Reads `--tokenizer`: `bytes`, a `tokenizer.json`, a SentencePiece model, a model's folder or
    /// one of tiktoken's encodings, else a hub name.
    ///
    /// What is plainly a path is never taken for a hub name, so that a mistyped one is reported as
    /// a missing file.
    pub fn from_arg(arg: &str) -> Self {
        // One that cannot be expanded is then reported as missing.
        let path = &expand_home(Path::new(arg)).unwrap_or_else(|_| arg.into());
        let [inside, vocab, merges, pieces] =
            [JSON_NAME, "vocab.json", "merges.txt", "tokenizer.model"].map(|it| path.join(it));
        if arg == "bytes" {
            Self::Bytes
        } else if is_sentencepiece(path)
            && (path.is_file() || looks_like_path(arg) && !path.exists())
        {
            Self::SentencePiece(path.to_owned())
        } else if arg.is_empty() || path.is_file() {
            Self::Json(path.to_owned())
        } else if vocab.is_file() && !inside.is_file() {
            Self::Gpt2 { vocab, merges }
        } else if pieces.is_file() && !inside.is_file() {
            Self::SentencePieceFolder(path.to_owned())
        } else if inside.is_file() || (looks_like_path(arg) && path.is_dir()) {
            Self::Json(inside)
        } else if looks_like_path(arg) {
            Self::Json(path.to_owned())
        } else if TIKTOKEN_NAMES.contains(&arg) {
            Self::Tiktoken(arg.to_owned())
        } else {
            Self::Hub(arg.to_owned())
        }
    }

    /// Reads upstream's `--tokenizer-type`, `--vocab-file` and `--merge-file`.
    /// Errors name those flags.
    pub fn from_upstream(
        tokenizer_type: &str,
        vocab_file: Option<PathBuf>,
        merge_file: Option<PathBuf>,
    ) -> Result<Self, Error> {
        let error = |problem| Error::input("--tokenizer-type", problem);
        let kind = choose(&tokenizer_type.into(), &Kind::names()).map_err(error)?;
        kind.with_files(vocab_file, merge_file).map_err(|lacking| {
            let flag = match lacking {
                Lacking::Vocab => "--vocab-file",
                Lacking::Merges => "--merge-file",
            };
            error(format!("{} needs {flag}", kind.name()))
        })
    }

    /// The `tokenizer_type`, `vocab_file` and `merge_file` that name this tokenizer.
    pub(crate) fn to_upstream(&self) -> (&'static str, [Option<&Path>; 2]) {
        let (kind, files) = match self {
            Self::Gpt2 { vocab, merges } => (Kind::Gpt2, [Some(&**vocab), Some(&**merges)]),
            Self::Json(path) => (Kind::Json, [Some(&**path), None]),
            Self::SentencePiece(path) => (Kind::SentencePiece, [Some(&**path), None]),
            Self::SentencePieceFolder(folder) => (Kind::Pretrained, [Some(&**folder), None]),
            Self::Tiktoken(name) => (Kind::Tiktoken, [Some(Path::new(name)), None]),
            Self::Hub(name) => (Kind::Pretrained, [Some(Path::new(name)), None]),
            Self::Bytes => (Kind::Bytes, [None, None]),
        };
        (kind.name(), files)
    }
}

/// Mistral adds a version to the name, as in `tokenizer.model.v3`.
fn is_sentencepiece(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.ends_with(".model") || name.contains(".model.v")
}

/// A hub name is `name` or `owner/name`.
fn looks_like_path(arg: &str) -> bool {
    arg.starts_with(['.', '/', '~'])
        || arg.ends_with('/')
        || arg.ends_with(".json")
        || arg.ends_with(".model")
        || arg.contains('\\')
        || arg.matches('/').count() > 1
}
