//! The tokens of an example: where its spans meet, and how it ends.

use neox_data::{Corpus, Preprocess, Tokenizer};
use serde_json::{Value, json};

use crate::support::{Scratch, assert_refused, documents};

const SPECIAL: [&str; 4] = ["<|endoftext|>", "<s>", "</s>", "<|end|>"];

/// A BPE that spells a space as `space`, and joins `river` to the `side` after it.
fn definition(space: &str, steps: Value) -> Value {
    let pairs = [["r", "i"], ["ri", "v"], ["riv", "e"], ["rive", "r"], ["river", "s"]];
    let letters = "iversd.Ċ".chars().map(String::from).chain([space.to_owned()]);
    let tokens =
        SPECIAL.map(String::from).into_iter().chain(letters).chain(pairs.map(|it| it.concat()));
    let vocab: serde_json::Map<_, _> = tokens.zip((0..).map(|id: u32| id.into())).collect();
    let added = SPECIAL.map(|content| {
        json!({
            "id": vocab[content], "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let model = json!({ "type": "BPE", "vocab": vocab, "merges": pairs });
    let mut definition = json!({ "added_tokens": added, "model": model });
    definition.as_object_mut().unwrap().extend(steps.as_object().unwrap().clone());
    definition
}

fn byte_level(add_prefix_space: bool) -> Value {
    let step =
        json!({ "type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true });
    definition("Ġ", json!({ "pre_tokenizer": step, "decoder": step }))
}

fn load(definition: &Value, config: Value) -> neox_data::Result<Tokenizer> {
    let scratch = Scratch::new();
    scratch.write("tokenizer_config.json", config.to_string());
    Tokenizer::from_json_file(&scratch.write("tokenizer.json", definition.to_string()))
}

/// The record's tokens as the vocabulary spells them, with brackets around each that is not counted.
fn spelt(tokenizer: &Tokenizer, record: Value, append_eod: bool) -> String {
    let scratch = Scratch::new();
    let (inputs, output_prefix) =
        (vec![scratch.write("a.jsonl", record.to_string())], scratch.path("c"));
    let job = Preprocess { inputs, output_prefix, append_eod, ..Preprocess::default() };
    let written = job.run(tokenizer).unwrap();
    let labels = written.labels.map(|prefix| std::fs::read(prefix.with_extension("bin")).unwrap());
    let is_ignored =
        |at: usize| labels.as_ref().is_some_and(|it| it[4 * at..][..4] == (-100_i32).to_le_bytes());
    let spell = |(at, &id)| match tokenizer.token(id).unwrap() {
        token if is_ignored(at) => format!("[{token}]"),
        token => token,
    };
    documents(&Corpus::open(&written.prefix).unwrap())[0].iter().enumerate().map(spell).collect()
}

fn example(tokenizer: &Tokenizer, prompt: &str, completion: &str) -> String {
    spelt(tokenizer, json!({ "prompt": prompt, "completion": completion }), true)
}

#[test]
fn an_example_ends_with_the_models_own_token_once() {
    let plain = load(&byte_level(false), json!({})).unwrap();
    for end in ["", "<|endoftext|>", "<|endoftext|><|endoftext|>", "<|endoftext|> \n"] {
        assert_eq!(example(&plain, "r", &format!(".{end}")), "[r].<|endoftext|>", "{end:?}");
    }
    assert_eq!(example(&plain, "r", "<|endoftext|>.\n"), "[r]<|endoftext|>.Ċ<|endoftext|>");
    assert_eq!(example(&plain, "<|endoftext|>", " "), "[<|endoftext|>]Ġ<|endoftext|>");

    // The model stops at a full stop too, but that is text.
    let stops = [3, 2, plain.encode(".").unwrap()[0]];
    let config = json!({ "eos_token": "<|end|>", "generation_config": { "eos_token_id": stops } });
    let chat = load(&byte_level(false), config).unwrap();
    for (completion, expected) in
        [(".", "[r].<|end|>"), (".<|end|>\n", "[r].<|end|>"), (".</s>", "[r].</s>")]
    {
        assert_eq!(example(&chat, "r", completion), expected);
    }
    for text in ["r", "r<|end|>"] {
        assert_eq!(spelt(&chat, json!({ "text": text }), true), "r<|end|>");
    }
}

#[test]
fn a_plain_document_that_ends_itself_gets_no_second_end_token() {
    let tokenizer = load(&byte_level(false), json!({})).unwrap();
    let tokens = spelt(&tokenizer, json!({ "text": "r<|endoftext|>\n" }), true);
    assert_eq!(tokens, "r<|endoftext|>");
}

#[test]
fn the_tokens_of_a_post_processor_go_around_the_whole_example() {
    let mut definition = byte_level(false);
    definition["post_processor"] =
        json!({ "type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2] });
    for (config, end) in [(json!({ "eos_token": "</s>" }), "</s>"), (json!({}), "<|endoftext|>")] {
        let tokenizer = load(&definition, config).unwrap();
        assert_eq!(example(&tokenizer, "river", "side"), format!("[<s>][river]side{end}"));
        assert_eq!(example(&tokenizer, "r", "."), format!("[<s>][r].{end}"));
        assert_eq!(spelt(&tokenizer, json!({ "text": "r" }), true), format!("<s>r{end}"));
        assert_eq!(spelt(&tokenizer, json!({ "text": "r" }), false), "<s>r</s>");
        assert_eq!(tokenizer.decode(&tokenizer.encode_prompt("r").unwrap()).unwrap(), "<s>r");
    }
}

#[test]
fn a_start_token_that_a_text_spells_out_is_not_put_in_again() {
    let mut definition = byte_level(false);
    definition["post_processor"] =
        json!({ "type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2] });
    let tokenizer = load(&definition, json!({ "eos_token": "</s>" })).unwrap();
    assert_eq!(example(&tokenizer, "<s>r", "."), "[<s>][r].</s>");
    assert_eq!(example(&tokenizer, "", "<s>."), "[<s>].</s>");
    assert_eq!(spelt(&tokenizer, json!({ "text": "<s>r</s>" }), true), "<s>r</s>");
    for prompt in ["", "<s>"] {
        assert_eq!(tokenizer.encode_prompt(prompt).unwrap(), [1]);
    }
}

#[test]
fn no_space_comes_between_a_prompt_and_its_completion() {
    let metaspace = |scheme| {
        let step = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme });
        definition("▁", json!({ "pre_tokenizer": { "type": "Sequence", "pretokenizers": [step] } }))
    };
    let prepending = json!({ "normalizer": { "type": "Sequence", "normalizers": [
        { "type": "Prepend", "prepend": "▁" },
        { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
    ]}});
    for (definition, expected) in [
        (byte_level(true), "[Ġ][river]sideĠriver<s>Ġriver"),
        (metaspace("always"), "[▁][river]side▁river<s>▁river"),
        (metaspace("first"), "[▁][river]side▁river<s>river"),
        (definition("▁", prepending), "[▁][river]side▁river<s>▁river"),
    ] {
        let tokens = example(&load(&definition, json!({})).unwrap(), "river", "side river<s>river");
        assert_eq!(tokens, format!("{expected}<|endoftext|>"));
    }
}

#[test]
fn a_post_processor_with_an_unknown_token_is_refused() {
    let mut definition = byte_level(false);
    definition["post_processor"] =
        json!({ "type": "BertProcessing", "cls": ["<s>", 1], "sep": ["?", 99] });
    assert_refused(load(&definition, json!({})), &["tokenizer.json", "id 99"]);
    definition["post_processor"] = json!({
        "type": "TemplateProcessing", "pair": [], "special_tokens": {},
        "single": [{ "SpecialToken": { "id": "<x>", "type_id": 0 } }],
    });
    assert_refused(load(&definition, json!({})), &["tokenizer.json", "<x>"]);
}

#[test]
fn a_prefix_space_comes_once_though_a_step_before_it_splits_the_text() {
    let mut definition = byte_level(false);
    let steps = [json!({ "type": "Punctuation" }), definition["pre_tokenizer"].take()];
    definition["pre_tokenizer"] = json!({ "type": "Sequence", "pretokenizers": steps });
    let config = json!({ "tokenizer_class": "GPT2Tokenizer", "add_prefix_space": true });
    let tokenizer = load(&definition, config).unwrap();
    assert_eq!(spelt(&tokenizer, json!({ "text": "r.d" }), false), "Ġr.d");
}

#[test]
fn a_pair_is_read_by_a_tokenizer_that_has_gained_a_token() {
    let (scratch, plain) = (Scratch::new(), load(&byte_level(false), json!({})).unwrap());
    let (inputs, output_prefix) = (vec![scratch.write("a.txt", "river")], scratch.path("c"));
    let job = Preprocess { inputs, output_prefix, append_eod: true, ..Preprocess::default() };
    let pair = [job.run(&plain).unwrap().prefix];
    let padded = load(&byte_level(false), json!({ "pad_token": "[PAD]" })).unwrap();
    assert_eq!(padded.vocab_size(), plain.vocab_size() + 1);
    assert_eq!(Corpus::load(&pair, &Default::default(), &padded, None).unwrap().tokens(), 2);
}
