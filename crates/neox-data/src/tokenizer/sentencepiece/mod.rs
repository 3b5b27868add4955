//! A SentencePiece model, as a pipeline that gives the same ids.

mod charsmap;
mod proto;
mod splits;

use std::cmp::Reverse;
use std::path::Path;

use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::normalizers::replace::ReplacePattern;
use tokenizers::normalizers::{Prepend, Replace, Sequence};
use tokenizers::{AddedToken, ModelWrapper, Result, Tokenizer};

use super::folder::Keys;
use super::gpt2::END_OF_TEXT;
use super::{merges, steps};
use crate::Error;
use proto::{Algorithm, Kind, Piece, Spec};

/// The score of a piece that no text gives. It is far below that of any way to spell it with others.
const NEVER: f64 = -1e6;

pub(super) struct SentencePiece {
    /// Its control pieces are special tokens, so unless it is told to split them, a text that
    /// spells one gives it.
    pub pipeline: Tokenizer,
    /// The special tokens, under the keys of a `tokenizer_config.json`.
    pub roles: Keys,
    /// The user-defined symbols.
    pub symbols: Vec<String>,
}

impl SentencePiece {
    pub(super) fn read(path: &Path) -> crate::Result<Self> {
        Self::new(&Spec::read(path)?).map_err(|cause| {
            Error::file(path, format!("this SentencePiece model cannot be used: {cause}"))
        })
    }

    fn new(spec: &Spec) -> Result<Self> {
        if spec.trainer.treat_whitespace_as_suffix {
            return Err("`treat_whitespace_as_suffix` is not supported".into());
        }
        let mut symbols: Vec<_> = spec.of_kind(Kind::UserDefined).collect();
        symbols.sort_by_key(|symbol| Reverse(symbol.len()));
        let model = match spec.trainer.algorithm() {
            Algorithm::Unigram => unigram(spec)?,
            Algorithm::Bpe | Algorithm::Char => bpe(spec, !symbols.is_empty())?,
            Algorithm::Word => return Err("`model_type` word is not supported".into()),
        };
        let mut pipeline = Tokenizer::new(model);
        pipeline
            .with_normalizer(Some(normalizer(spec, &symbols)?))?
            .with_decoder(Some(steps::piece_decoder(spec.normalizer.add_dummy_prefix())?));
        // Without symbols, BPE reaches a piece only by merges.
        if spec.trainer.algorithm() == Algorithm::Unigram || !symbols.is_empty() {
            pipeline.with_pre_tokenizer(Some(splits::new(spec, &symbols)?));
        }

        let (trainer, unknown) = (&spec.trainer, &*spec.pieces[spec.unknown].text);
        let special: Vec<_> = spec.of_kind(Kind::Control).chain([unknown]).collect();
        let roles = [
            ("bos_token", trainer.bos_piece()),
            ("eos_token", trainer.eos_piece()),
            ("unk_token", unknown),
            ("pad_token", trainer.pad_piece()),
        ];
        let roles = roles.into_iter().filter(|(_, piece)| special.contains(piece));
        let roles = roles.map(|(role, piece)| (role.to_owned(), piece.into())).collect();
        pipeline.add_tokens(special.iter().map(|&piece| AddedToken::from(piece, true)))?;
        Ok(Self { pipeline, roles, symbols: symbols.into_iter().map(str::to_owned).collect() })
    }

    /// The pipeline and conventions of GPT-NeoX's `SPMTokenizer`, which hands a text to
    /// SentencePiece as it is, and ends a document with `<|endoftext|>` if the model has that.
    pub(super) fn alone(self) -> Result<(Tokenizer, Keys)> {
        let Self { mut pipeline, mut roles, .. } = self;
        if pipeline.token_to_id(END_OF_TEXT).is_some() {
            pipeline.add_tokens([AddedToken::from(END_OF_TEXT, true)])?;
            roles.insert("eos_token".into(), END_OF_TEXT.into());
        }
        pipeline.set_encode_special_tokens(true);
        roles.insert("split_special_tokens".into(), true.into());
        Ok((pipeline, roles))
    }
}

fn normalizer(spec: &Spec, symbols: &[&str]) -> Result<Sequence> {
    let rules = &spec.normalizer;
    let pattern = |pattern: &str| ReplacePattern::Regex(pattern.to_owned());
    let mut steps = charsmap::steps(&rules.precompiled_charsmap, symbols)?;
    if rules.remove_extra_whitespaces() {
        steps.push(Replace::new(pattern(" {2,}"), " ")?.into());
        steps.push(Replace::new(pattern(r"\A |[ ▁]+\z"), "")?.into());
    }
    let space = if rules.escape_whitespaces() { "▁" } else { " " };
    if rules.add_dummy_prefix() {
        steps.push(Prepend::new(space.to_owned()).into());
    }
    steps.push(Replace::new(" ", space)?.into());
    Ok(Sequence::new(steps))
}

fn unigram(spec: &Spec) -> Result<ModelWrapper> {
    let score = |piece: &Piece| match piece.kind() {
        Kind::Normal => piece.score.into(),
        // Above every learnt piece, whose score is a log-probability, and the more so the longer.
        Kind::UserDefined => 0.1 * (piece.text.len() - 1) as f64,
        Kind::Unknown | Kind::Control | Kind::Unused | Kind::Byte => NEVER,
    };
    let vocab = spec.pieces.iter().map(|piece| (piece.text.clone(), score(piece))).collect();
    Ok(Unigram::from(vocab, Some(spec.unknown), spec.trainer.byte_fallback)?.into())
}

fn bpe(spec: &Spec, has_symbols: bool) -> Result<ModelWrapper> {
    let joinable = spec.pieces.iter().filter(|it| matches!(it.kind(), Kind::Normal | Kind::Unused));
    let ranked: Vec<_> = joinable.map(|piece| (&*piece.text, -f64::from(piece.score))).collect();
    let merges = merges::from_ranks(&ranked);
    // SentencePiece builds such a piece and then takes it apart again.
    let unused: foldhash::HashSet<_> = spec.of_kind(Kind::Unused).collect();
    let mut joined = merges.iter().map(|(left, right)| [&**left, right].concat());
    if !unused.is_empty()
        && let Some(piece) = joined.find(|piece| unused.contains(&**piece))
    {
        return Err(
            format!("merges into unused pieces, such as {piece:?}, are not supported").into()
        );
    }
    let vocab: Vocab = spec.pieces.iter().map(|piece| piece.text.clone()).zip(0..).collect();
    let model = BPE::builder()
        .vocab_and_merges(vocab, merges)
        .unk_token(spec.pieces[spec.unknown].text.clone())
        .fuse_unk(true)
        .byte_fallback(spec.trainer.byte_fallback)
        // No merges lead to a symbol, so it has to be looked up whole.
        .ignore_merges(has_symbols);
    Ok(model.build()?.into())
}
