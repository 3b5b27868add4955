//! GPT-2's `vocab.json` and `merges.txt`, as a `tokenizer.json`.

use std::collections::HashMap;
use std::path::Path;

use serde_json::json;

use crate::{Error, Result, text};

pub(super) const END_OF_TEXT: &str = "<|endoftext|>";

/// The tokenizer that transformers builds from the same two files.
pub(super) fn to_tokenizer_json(vocab_path: &Path, merges_path: &Path) -> Result<String> {
    let vocab: HashMap<String, u32> = serde_json::from_str(&text::read_to_string(vocab_path)?)
        .map_err(|error| {
            let cause = format!(
                "this is not a GPT-2 vocabulary, which maps tokens to ids: {error} \
                 (a tokenizer.json needs tokenizer_type HFTokenizer)"
            );
            Error::file(vocab_path, cause)
        })?;

    let merges_text = text::read_to_string(merges_path)?;
    let mut merges = Vec::new();
    for (number, line) in (1..).zip(merges_text.lines()) {
        let refuse = |cause: String| Err(Error::line(merges_path, number, cause));
        let (left, right) = match line.split_ascii_whitespace().collect::<Vec<_>>()[..] {
            [] => continue,
            _ if number == 1 && line.starts_with("#version") => continue,
            [left, right] => (left, right),
            _ => return refuse("a merge is two tokens with a space between them".into()),
        };
        for token in [left, right, &[left, right].concat()] {
            if !vocab.contains_key(token) {
                return refuse(format!("the token {token:?} is not in {}", vocab_path.display()));
            }
        }
        merges.push([left, right]);
    }
    if merges.is_empty() {
        return Err(Error::file(merges_path, "there are no merges"));
    }

    let byte_level = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true,
    });
    let end_of_text = vocab.get(END_OF_TEXT).map(|id| {
        json!({
            "id": id, "content": END_OF_TEXT, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": end_of_text.as_slice(),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocab, "merges": merges },
    });
    Ok(tokenizer.to_string())
}
