//! OpenAI's encodings, as pipelines that give the ids that tiktoken gives.

use tiktoken_rs::CoreBPE;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{AddedToken, Result, Tokenizer};

use super::{byte_level, merges, steps};

/// tiktoken's own spelling has possessive repeats, which transformers would read as nested ones.
const CL100K_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The encoding that tiktoken knows as `name`.
pub(super) fn pipeline(name: &str) -> Result<Tokenizer> {
    // Without a pattern of its own, an encoding has GPT-2's.
    let (encoding, pattern) = match name {
        "gpt2" | "r50k_base" => (tiktoken_rs::r50k_base(), None),
        "p50k_base" => (tiktoken_rs::p50k_base(), None),
        "p50k_edit" => (tiktoken_rs::p50k_edit(), None),
        "cl100k_base" => (tiktoken_rs::cl100k_base(), Some(CL100K_PATTERN)),
        "o200k_base" => (tiktoken_rs::o200k_base(), Some(tiktoken_rs::O200K_BASE_PAT_STR)),
        _ => {
            let known = "gpt2, r50k_base, p50k_base, p50k_edit, cl100k_base or o200k_base";
            return Err(format!("tiktoken has no encoding {name:?}; use {known}").into());
        }
    };
    let encoding = encoding?;
    let mut pipeline = Tokenizer::new(model(&encoding)?);
    let bytes = ByteLevel::default().add_prefix_space(false);
    pipeline.with_decoder(Some(bytes));
    match pattern {
        Some(pattern) => pipeline.with_pre_tokenizer(Some(steps::split_bytes(pattern)?)),
        None => pipeline.with_pre_tokenizer(Some(bytes)),
    };
    let special = encoding.special_tokens().into_iter().map(|it| AddedToken::from(it, true));
    pipeline.add_tokens(special)?;
    Ok(pipeline)
}

/// Every id up to the largest gets an entry, since added tokens can only follow the last.
fn model(encoding: &CoreBPE) -> Result<BPE> {
    let special = encoding.special_tokens();
    let special = special.iter().flat_map(|token| encoding.encode_with_special_tokens(token));
    let (last_special, alphabet) = (special.max().unwrap_or(0), byte_level::alphabet());
    let spell = |id| match encoding.decode_bytes(&[id]) {
        Ok(bytes) => Some(bytes.iter().map(|&byte| alphabet[usize::from(byte)]).collect()),
        Err(_) => (id < last_special).then(|| format!("<|reserved_{id}|>")),
    };
    let tokens: Vec<String> = (0..).map_while(spell).collect();
    let ranked: Vec<_> = tokens.iter().map(String::as_str).zip((0..).map(f64::from)).collect();
    let merges = merges::from_ranks(&ranked);
    let vocab: Vocab = tokens.into_iter().zip(0..).collect();
    BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(true).build()
}
