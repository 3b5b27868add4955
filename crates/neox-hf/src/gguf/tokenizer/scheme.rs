//! Which of llama.cpp's tokenizers prepares and splits a text as a `tokenizer.json` does.

use serde_json::{Value, json};

/// How SentencePiece spells a space.
pub(super) const SPACE: &str = "▁";

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const GPT4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// llama.cpp knows a pre-tokeniser only by its name. Each has the patterns that split a text in
/// turn, and says whether a piece that is a token skips the merges.
const PRE_TOKENIZERS: [(&str, &[&str], bool); 7] = [
    ("gpt-2", &[GPT2], false),
    ("smollm", &[DIGIT, GPT2], false),
    ("llama-bpe", &[LLAMA3], true),
    ("dbrx", &[LLAMA3], false),
    ("qwen2", &[QWEN2], false),
    ("tekken", &[TEKKEN], true),
    ("gpt-4o", &[GPT4O], false),
];

/// One of llama.cpp's tokenizers.
#[derive(Clone, Copy)]
pub(super) enum Scheme {
    /// Merges the bytes of each piece that the pre-tokeniser `name` gives.
    ByteLevel { name: &'static str, ignores_merges: bool },
    /// Joins the characters of the whole text by their tokens' scores.
    SentencePiece { space_prefix: bool },
}

impl Scheme {
    /// The scheme of `definition`, or what llama.cpp lacks for it. `notes` gains each kind of text
    /// that the two prepare differently.
    pub(super) fn of(definition: &Value, notes: &mut Vec<String>) -> Result<Self, String> {
        let model = &definition["model"];
        if model["type"] != "BPE" {
            return Err(format!("tokenizer for a model of type {}", model["type"]));
        }
        for key in ["continuing_subword_prefix", "end_of_word_suffix"] {
            if model[key].as_str().is_some_and(|affix| !affix.is_empty()) {
                return Err(format!("BPE with a `{key}`"));
            }
        }
        let mut all = steps(&definition["normalizer"], "normalizers");
        all.extend(steps(&definition["pre_tokenizer"], "pretokenizers"));
        if all.first().is_some_and(|step| step["type"] == "NFC") {
            all.remove(0);
            notes.push("llama.cpp does not normalise Unicode, so give it text in NFC".into());
        }
        match all.split_last() {
            Some((last, splits)) if last["type"] == "ByteLevel" => {
                byte_level(splits, last, model["ignore_merges"] == true, notes)
            }
            _ if model["byte_fallback"] == true => sentencepiece(&all, notes),
            _ => Err("BPE that neither is byte-level nor has `byte_fallback`".into()),
        }
    }
}

fn steps<'a>(step: &'a Value, list: &str) -> Vec<&'a Value> {
    match step[list].as_array() {
        Some(inner) => inner.iter().flat_map(|step| steps(step, list)).collect(),
        None if step.is_null() => Vec::new(),
        None => vec![step],
    }
}

fn byte_level(
    splits: &[&Value],
    last: &Value,
    ignores_merges: bool,
    notes: &mut Vec<String>,
) -> Result<Scheme, String> {
    if last["add_prefix_space"] == true {
        return Err("byte-level BPE that puts a space before a text (`add_prefix_space`)".into());
    }
    let patterns = splits.iter().map(|step| pattern(step).ok_or_else(|| unknown(step)));
    let mut patterns = patterns.collect::<Result<Vec<_>, _>>()?;
    patterns.extend((last["use_regex"] == true).then_some(GPT2));
    if matches!(patterns[..], [TEKKEN | GPT4O]) {
        notes.push(
            "llama.cpp splits words differently at combining marks and non-ASCII capitals".into(),
        );
    }
    let known = PRE_TOKENIZERS.iter().filter(|(_, own, _)| *own == patterns);
    match known.min_by_key(|(.., ignores)| *ignores != ignores_merges) {
        Some(&(name, _, ignores_merges)) => Ok(Scheme::ByteLevel { name, ignores_merges }),
        None => Err(format!("pre-tokeniser that splits a text by {}", json!(patterns))),
    }
}

/// The pattern whose matches `step` makes pieces of.
fn pattern(step: &Value) -> Option<&str> {
    match (step["type"].as_str()?, step["behavior"].as_str(), step["invert"].as_bool()) {
        ("Digits", ..) if step["individual_digits"] == true => Some(DIGIT),
        // The second drops what does not match, which for the known patterns is nothing.
        ("Split", Some("Isolated"), _) | ("Split", Some("Removed"), Some(true)) => {
            step["pattern"]["Regex"].as_str()
        }
        _ => None,
    }
}

fn sentencepiece(steps: &[&Value], notes: &mut Vec<String>) -> Result<Scheme, String> {
    let (mut marks_spaces, mut space_prefix) = (false, false);
    for step in steps {
        let is_at_spaces = step["pattern"]["String"] == " ";
        match step["type"].as_str() {
            Some("Prepend") if step["prepend"] == SPACE => space_prefix = true,
            Some("Replace") if is_at_spaces && step["content"] == SPACE => marks_spaces = true,
            // Gemma's, which finds no space left to split at.
            Some("Split") if is_at_spaces && marks_spaces && step["invert"] == false => {}
            Some("Metaspace") if step["replacement"] == SPACE && step["split"] == false => {
                marks_spaces = true;
                if !space_prefix && step["prepend_scheme"] != "never" {
                    space_prefix = true;
                    let also = match step["prepend_scheme"] == "first" {
                        true => "starts with a space or follows a special token",
                        false => "starts with a space",
                    };
                    notes.push(format!("llama.cpp puts a space even before a text that {also}"));
                }
            }
            _ => return Err(unknown(step)),
        }
    }
    match marks_spaces {
        true => Ok(Scheme::SentencePiece { space_prefix }),
        false => Err(format!("BPE with `byte_fallback` that does not spell a space as {SPACE}")),
    }
}

fn unknown(step: &Value) -> String {
    // A table of characters would fill the screen.
    let mut step = step.as_object().cloned().unwrap_or_default();
    step.shift_remove("precompiled_charsmap");
    format!("tokenizer with the step {}", Value::Object(step))
}
