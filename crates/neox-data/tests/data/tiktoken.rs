//! OpenAI's encodings, against tiktoken's own algorithm.

use neox_data::Tokenizer;

use crate::support::assert_refused;
use crate::tokenizer::stored;

const PARTS: [&str; 14] = [
    " ",
    "          ",
    "\n",
    "\r\n\t",
    "I'LL",
    "'s",
    "CamelCase",
    "1234567",
    "e\u{301}",
    "河流",
    "😀",
    "=====/",
    "<|endoftext|>",
    "<|fim_prefix|>",
];

fn assert_agrees(tokenizer: &Tokenizer, theirs: &tiktoken_rs::CoreBPE) {
    let pairs = PARTS.map(|a| PARTS.map(|b| [a, b].concat())).concat();
    for text in pairs.iter().chain([&pairs.concat(), &include_str!("tiktoken.rs").to_owned()]) {
        let ids = tokenizer.encode(text).unwrap();
        assert_eq!(ids, theirs.encode_with_special_tokens(text), "{text:?}");
        assert_eq!(tokenizer.decode(&ids).unwrap(), *text);
    }
}

#[test]
fn an_encoding_with_gaps_among_its_ids_gives_tiktokens() {
    let tokenizer = Tokenizer::from_tiktoken("cl100k_base").unwrap();
    assert_eq!((tokenizer.vocab_size(), tokenizer.eod()), (100_277, 100_257));
    assert_agrees(&tokenizer, &tiktoken_rs::cl100k_base().unwrap());
}

#[test]
fn the_stored_copy_of_an_encoding_with_gpt2s_pattern_gives_tiktokens_ids() {
    let tokenizer = stored(&Tokenizer::from_tiktoken("p50k_edit").unwrap());
    assert_eq!((tokenizer.vocab_size(), tokenizer.eod()), (50_284, 50_256));
    assert_agrees(&tokenizer, &tiktoken_rs::p50k_edit().unwrap());
}

#[test]
fn an_unknown_encoding_is_refused_with_the_known_ones() {
    assert_refused(Tokenizer::from_tiktoken("cl100k"), &["\"cl100k\"", "cl100k_base"]);
}
