//! Each kind of tokenizer, against the ids that llama.cpp gave with its file.

use gguf_rs_lib::reader::open_gguf_file;

use super::*;

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";

/// Each of these joins what some pre-tokeniser keeps apart. `cab` is a token that none leads to.
const BYTE_MERGES: &str = "b c,a b,Ġ a,1 2,12 3,123 4,' S,' s,a 's,( a,a B,! Ċ,Ċ Ċ,Ġ Ġ,Ã ©";
/// Ids follow another order than ranks, and `abc` comes of its later merge alone.
const PIECE_MERGES: &str = "b c,▁ a,ab c,a b,c a,a bc,▁ ▁,▁a bc,é é";

/// A BPE over `alphabet`. `changes` replaces its steps.
fn definition(alphabet: Vec<String>, merges: &str, changes: Value) -> Value {
    let merges: Vec<_> = merges.split(',').collect();
    let mut tokens = alphabet;
    tokens.extend(merges.iter().map(|merge| merge.replace(' ', "")));
    tokens.extend(["<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>"].map(String::from));
    tokens.sort();
    tokens.dedup();
    let vocab: serde_json::Map<_, _> =
        tokens.into_iter().zip((0..).map(|id: u32| id.into())).collect();
    let added = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|end|>", "<think>"].map(|token| {
        json!({
            "id": vocab.get(token).cloned().unwrap_or(vocab.len().into()), "content": token,
            "special": token != "<think>", "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false,
        })
    });
    let mut all = json!({
        "added_tokens": added, "model": { "type": "BPE", "vocab": vocab, "merges": merges },
    });
    all.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    all
}

fn byte_level(first: Option<Value>, use_regex: bool, ignore_merges: bool) -> Value {
    let last = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex,
    });
    let steps: Vec<_> = first.into_iter().chain([last.clone()]).collect();
    let alphabet = ('!'..='~').chain('¡'..='¬').chain('®'..='Ń').map(String::from);
    let steps = json!({
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps }, "decoder": last,
    });
    let mut all = definition(alphabet.chain(["cab".into()]).collect(), BYTE_MERGES, steps);
    all["model"]["ignore_merges"] = ignore_merges.into();
    all
}

fn split_by(pattern: &str, ignore_merges: bool) -> Value {
    let split = json!({
        "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false,
    });
    byte_level(Some(split), false, ignore_merges)
}

fn sentencepiece(steps: Value) -> Value {
    let bytes = (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>"));
    let mut all =
        definition(bytes.chain("▁abcé".chars().map(String::from)).collect(), PIECE_MERGES, steps);
    all["model"]["byte_fallback"] = true.into();
    let ids = [&all["model"]["vocab"]["<s>"]];
    all["post_processor"] = json!({
        "type": "TemplateProcessing", "pair": [],
        "single": [
            { "SpecialToken": { "id": "<s>", "type_id": 0 } },
            { "Sequence": { "id": "A", "type_id": 0 } },
        ],
        "special_tokens": { "<s>": { "id": "<s>", "ids": ids, "tokens": ["<s>"] } },
    });
    all
}

fn marking_spaces() -> Value {
    json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" })
}

fn llama2() -> Value {
    let steps = [json!({ "type": "Prepend", "prepend": "▁" }), marking_spaces()];
    sentencepiece(json!({ "normalizer": { "type": "Sequence", "normalizers": steps } }))
}

fn load(definition: &Value, config: Value) -> Tokenizer {
    let folder = Folder(tempdir().unwrap());
    folder.write("tokenizer.json", definition.to_string());
    folder.write("tokenizer_config.json", config.to_string());
    Tokenizer::from_json_file(&folder.0.path().join("tokenizer.json")).unwrap()
}

#[test]
fn llama_cpp_gives_the_ids_of_every_kind_of_tokenizer() {
    let digits = json!({ "type": "Digits", "individual_digits": true });
    let gpt4o = TEKKEN
        .replace(r"\p{M}]+|", &format!(r"\p{{M}}]+{CONTRACTION}|"))
        .replace(r"*|\p{N}|", &format!(r"*{CONTRACTION}|\p{{N}}{{1,3}}|"));
    let gemma = sentencepiece(json!({
        "normalizer": marking_spaces(),
        "pre_tokenizer": {
            "type": "Split", "pattern": { "String": " " }, "behavior": "MergedWithPrevious",
            "invert": false,
        },
    }));
    let mut phi3 = llama2();
    [2, 4, 5].into_iter().for_each(|at| phi3["added_tokens"][at]["rstrip"] = true.into());
    let cases = [
        ("gpt2", byte_level(None, true, false)),
        ("smollm", byte_level(Some(digits), true, false)),
        ("llama3", split_by(LLAMA3, true)),
        ("llama3-merged", split_by(LLAMA3, false)),
        ("qwen2", split_by(&LLAMA3.replace("{1,3}", ""), false)),
        ("tekken", split_by(TEKKEN, true)),
        ("gpt4o", split_by(&gpt4o, false)),
        ("llama2", llama2()),
        ("gemma", gemma),
        ("phi3", phi3),
    ];
    let loaded = cases.iter().map(|(name, definition)| (*name, load(definition, json!({}))));
    let all: Vec<_> = loaded.chain([("bytes", Tokenizer::bytes())]).collect();
    let (checked, model) = (Checked::new(), model("llama", json!({})));
    for (name, tokenizer) in &all {
        let summary =
            checked.write(&format!("tokens-{name}"), export(&model, tokenizer, GgmlType::F16));
        let is_approximate = ["tekken", "gpt4o"].contains(name);
        assert_eq!(summary.notes.len(), usize::from(is_approximate), "{name}");
    }
    for (name, tokenizer) in &all {
        let name = format!("tokens-{name}");
        checked.assert_verified(&name);
        let ids = tokenizer.encode_prompt(checked.verified["text"].as_str().unwrap()).unwrap();
        assert_eq!(json!(ids), checked.verified[&name]["ids"], "{name}");
    }
}

#[test]
fn a_tokenizer_that_llama_cpp_lacks_is_refused_and_a_small_difference_is_told() {
    let changed = |mut definition: Value, change: fn(&mut Value)| {
        change(&mut definition);
        attempt(&model("llama", json!({})), &load(&definition, json!({})))
    };
    let gpt2 = || byte_level(None, true, false);
    fn metaspace(split: bool) -> Value {
        json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": split })
    }
    fn rename(all: &mut Value, old: &str, new: &str) {
        let vocab = all["model"]["vocab"].as_object_mut().unwrap();
        let id = vocab.remove(old).unwrap();
        vocab.insert(new.into(), id);
    }
    for (outcome, words) in [
        (changed(split_by("[a-z]+", false), |_| {}), "[a-z]+"),
        (changed(gpt2(), |it| it["normalizer"] = json!({ "type": "Lowercase" })), "Lowercase"),
        (changed(gpt2(), |it| it["model"]["ignore_merges"] = true.into()), "\"cab\""),
        (changed(gpt2(), |it| rename(it, "cab", "ab\0")), "earlier one"),
        (changed(llama2(), |it| it["pre_tokenizer"] = metaspace(true)), "Metaspace"),
        (changed(llama2(), |it| it["model"]["byte_fallback"] = false.into()), "`byte_fallback`"),
        (changed(llama2(), |it| rename(it, "<0xC3>", "x")), "<0xC3>"),
        (changed(llama2(), |it| it["model"]["merges"][8] = "b c".into()), "halves of \"éé\""),
    ] {
        assert_refused(outcome, &["llama.cpp", words]);
    }
    // No text gives this token whole, so it is all the same whether merges are skipped.
    changed(byte_level(None, true, true), |it| rename(it, "cab", "<|reserved|>")).unwrap();
    for (outcome, words) in [
        (changed(gpt2(), |it| it["normalizer"] = json!({ "type": "NFC" })), "NFC"),
        (changed(gpt2(), |it| it["added_tokens"][5]["lstrip"] = true.into()), "`lstrip`"),
        (changed(sentencepiece(json!({ "pre_tokenizer": metaspace(false) })), |_| {}), "a space"),
    ] {
        let notes = outcome.unwrap().notes;
        assert!(notes.len() == 1 && notes[0].contains(words), "{notes:?}");
    }
}

#[test]
fn the_file_has_the_end_tokens_and_every_template() {
    let (definition, folder) = (llama2(), tempdir().unwrap());
    let id = |token: &str| definition["model"]["vocab"][token].as_u64();
    let config = json!({
        "eos_token": "<|end|>", "unk_token": "<unk>",
        "generation_config": { "eos_token_id": [id("</s>"), id("<|end|>")] },
        "chat_template": [
            { "name": "default", "template": "{{ messages }}" },
            { "name": "Tool use", "template": "{{ tools }}" },
        ],
    });
    let (tokenizer, to) = (load(&definition, config), folder.path().join("m.gguf"));
    export(&model("llama", json!({})), &tokenizer, GgmlType::F16).write(&to, weight).unwrap();

    let file = open_gguf_file(&to).unwrap();
    for (role, token) in [("bos", "<s>"), ("eos", "<|end|>"), ("eot", "</s>"), ("unknown", "<unk>")]
    {
        assert_eq!(file.metadata().get_u64(&format!("tokenizer.ggml.{role}_token_id")), id(token));
    }
    let template = |key| file.metadata().get_string(key);
    assert_eq!(template("tokenizer.chat_template"), Some("{{ messages }}"));
    assert_eq!(template("tokenizer.chat_template.tool_use"), Some("{{ tools }}"));
}
