//! Reading weights and tokenizers.

use std::fs;
use std::path::Path;

use neox_hf::{Dtype, Tensor};
use serde_json::{Value, json};

use crate::support::*;

const TABLE: &str = "gpt_neox.embed_in.weight";

#[track_caller]
fn assert_is_the_tiny_model(folder: &Folder) {
    let expected = read_json(&fixture("import_logits.json"));
    assert_close(&imported_logits(folder.0.path()), &expected, "import");
}

fn with_tensors(config: Value, edit: impl FnOnce(&mut Vec<(String, Tensor)>)) -> Folder {
    let (folder, mut tensors) = (Folder::with_config(config), published_tensors());
    edit(&mut tensors);
    folder.write_tensors("model.safetensors", &tensors);
    folder
}

fn take(tensors: &mut Vec<(String, Tensor)>, name: &str) -> Tensor {
    tensors.remove(tensors.iter().position(|(other, _)| other == name).unwrap()).1
}

fn write_index(folder: &Folder, name: &str, shards: [&str; 2]) {
    let map = json!({ "weight_map": { TABLE: shards[0], "embed_out.weight": shards[1] } });
    folder.write(&format!("{name}.index.json"), map.to_string());
}

#[test]
fn safetensors_give_transformers_logits_and_win_over_a_pickle() {
    let folder = Folder::with_config(json!({}));
    folder.copy("model.safetensors", "model.safetensors");
    folder.write("pytorch_model.bin", "never opened");
    assert_is_the_tiny_model(&folder);
    assert_eq!(folder.weights().unwrap().dtype(), Dtype::F16);
}

#[test]
fn sharded_safetensors_give_transformers_logits() {
    let (folder, tensors) = (Folder::with_config(json!({})), published_tensors());
    folder.write_tensors("a.safetensors", &tensors[..4]);
    folder.write_tensors("b.safetensors", &tensors[4..]);
    write_index(&folder, "model.safetensors", ["a.safetensors", "b.safetensors"]);
    assert_is_the_tiny_model(&folder);

    fs::remove_file(folder.0.path().join("b.safetensors")).unwrap();
    assert_refused(folder.weights(), &["it has no b.safetensors"]);
}

#[test]
fn pickles_with_old_buffers_give_transformers_logits_whole_or_sharded() {
    let folder = Folder::with_config(json!({}));
    folder.copy("whole.bin", "pytorch_model.bin");
    assert_is_the_tiny_model(&folder);

    let folder = Folder::with_config(json!({}));
    folder.copy("first.bin", "a.bin");
    folder.copy("rest.bin", "b.bin");
    write_index(&folder, "pytorch_model.bin", ["a.bin", "b.bin"]);
    assert_is_the_tiny_model(&folder);
}

#[test]
fn a_call_in_a_pickle_is_not_made() {
    let folder = Folder::with_config(json!({}));
    folder.copy("call.bin", "pytorch_model.bin");
    assert_refused(folder.weights(), &[]);
    assert!(!Path::new("made-by-a-pickle").exists());
}

#[test]
fn a_shard_outside_the_folder_is_refused() {
    let folder = Folder::with_config(json!({}));
    let absolute = fixture("model.safetensors");
    for shard in ["../model.safetensors", absolute.to_str().unwrap()] {
        write_index(&folder, "model.safetensors", [shard; 2]);
        assert_refused(folder.weights(), &["index.json", "not a file in the model's folder"]);
    }
}

#[test]
fn the_head_may_be_called_lm_head_and_mixed_types_widen() {
    let folder = with_tensors(json!({}), |tensors| {
        let head = take(tensors, "embed_out.weight").cast(Dtype::F32);
        tensors.push(("lm_head.weight".into(), head));
    });
    assert_is_the_tiny_model(&folder);
    assert_eq!(folder.weights().unwrap().read("embed_in.weight").unwrap().dtype, Dtype::F32);
}

#[test]
fn a_tied_pair_may_be_stored_under_either_name_or_both_if_they_agree() {
    let tied = json!({ "tie_word_embeddings": true });
    let table = take(&mut published_tensors(), TABLE);
    for names in [&[TABLE][..], &["lm_head.weight"], &[TABLE, "embed_out.weight"]] {
        let folder = with_tensors(tied.clone(), |tensors| {
            tensors.retain(|(name, _)| !name.contains("embed_"));
            tensors.extend(names.iter().map(|&name| (name.to_owned(), table.clone())));
        });
        assert_eq!(folder.weights().unwrap().read("embed_in.weight").unwrap(), table);
    }
    let unequal = with_tensors(tied, |_| {});
    assert_refused(unequal.weights(), &["`embed_out.weight` differs", "`tie_word_embeddings`"]);
}

#[test]
fn tensors_that_do_not_fit_the_config_are_named() {
    let renamed = with_tensors(json!({}), |tensors| {
        let table = take(tensors, TABLE);
        tensors.push(("wte.weight".into(), table));
    });
    assert_refused(renamed.weights(), &[&format!("lack `{TABLE}`"), "unknown `wte.weight`"]);

    let deeper = with_tensors(json!({ "num_hidden_layers": 2 }), |_| {});
    assert_refused(deeper.weights(), &["`gpt_neox.layers.1.input_layernorm.weight`", "9 more"]);

    let wider = with_tensors(json!({ "intermediate_size": 7 }), |_| {});
    assert_refused(wider.weights(), &["dense_h_to_4h.weight", "[6, 16]", "[7, 16]"]);

    let bytes = with_tensors(json!({}), |tensors| {
        let table = take(tensors, TABLE).cast(Dtype::U8);
        tensors.push((TABLE.into(), table));
    });
    assert_refused(bytes.weights(), &[TABLE, "is U8"]);

    let twice = with_tensors(json!({}), |tensors| {
        tensors.push(("lm_head.weight".into(), tensors[0].1.clone()));
    });
    assert_refused(twice.weights(), &["`lm_head.weight` repeats `embed_out.weight`"]);
}

#[test]
fn absent_or_damaged_files_are_named() {
    let folder = Folder::with_config(json!({}));
    assert_refused(folder.weights(), &["no model.safetensors and no pytorch_model.bin"]);
    assert_refused(folder.open().unwrap().tokenizer(), &["no tokenizer.json"]);

    let pickle = fs::read(fixture("whole.bin")).unwrap();
    folder.write("pytorch_model.bin", &pickle[..pickle.len() / 2]);
    assert_refused(folder.weights(), &["pytorch_model.bin"]);

    let whole = fs::read(fixture("model.safetensors")).unwrap();
    let header =
        br#"{"a":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}}"#;
    let claims_a_tebibyte = [&(header.len() as u64).to_le_bytes()[..], &header[..]].concat();
    let cases = [
        (&whole[..whole.len() - 1], "its header describes"),
        (&claims_a_tebibyte[..], "its header describes"),
        (&whole[..40], "its header is damaged"),
        (&[], "not a safetensors file"),
        (&[0xff; 64], "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ];
    for (contents, words) in cases {
        folder.write("model.safetensors", contents);
        assert_refused(folder.weights(), &["model.safetensors", words]);
    }
}

#[test]
fn a_tokenizer_may_be_gpt2s_two_files_but_not_larger_than_the_table() {
    for (rows, fits) in [(4, true), (3, false)] {
        let folder = Folder::with_config(json!({ "vocab_size": rows }));
        folder.write("vocab.json", r#"{"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}"#);
        folder.write("merges.txt", "a b\n");
        match folder.open().unwrap().tokenizer() {
            tokenizer if fits => assert_eq!(tokenizer.unwrap().encode("aab").unwrap(), [0, 2]),
            tokenizer => assert_refused(tokenizer, &["has 4 ids", "`vocab_size` is 3"]),
        }
    }
}
