//! Writing folders, against what transformers made of the same ones.

use std::path::{Path, PathBuf};
use std::{env, fs};

use neox_config::{Activation, Model, Norm, Parameter, Positions, RopeScaling};
use neox_data::Tokenizer;
use neox_hf::{Dtype, Error, HfModel, Tensor};
use neox_model::RandomKey;
use serde_json::json;
use tempfile::{TempDir, tempdir};

use crate::support::*;

const VOCAB: usize = 10;
/// As in make_exports.py.
const TEXT: &str = "A <0x41> é€ <|endoftext|>\0 ab  .";

type Change = fn(&mut Model);

/// Changes to a model that transformers expresses as it is.
const VARIANTS: [(&str, Change); 17] = [
    ("own_intermediate_size", |model| model.intermediate = 21),
    ("tanh_gelu", |model| model.activation = Activation::GeluTanh),
    ("shared_norm", |model| model.shared_norm = true),
    ("sequential_relu", |model| {
        (model.parallel_residual, model.activation) = (false, Activation::Relu)
    }),
    ("tied_silu", |model| (model.tied_head, model.activation) = (true, Activation::Silu)),
    ("mish_without_biases", |model| {
        (model.attention_bias, model.mlp_bias) = (false, false);
        (model.norm, model.activation) = (Norm::Layer { bias: false }, Activation::Mish);
    }),
    ("non_parametric_norm", |model| model.norm = Norm::NonParametric),
    ("grouped_keys", |model| (model.heads, model.kv_heads) = (4, 2)),
    ("no_positions", |model| model.positions = Positions::None),
    ("window_as_wide_as_the_text", |model| model.window = Some(model.max_positions - 1)),
    ("stable_tied_table", |model| (model.stable_tokens, model.tied_head) = (true, true)),
    // In floating point, 49 · (2 / 49) is under 2.
    ("awkward_rotary_share", |model| {
        (model.hidden, model.heads, model.kv_heads) = (49, 1, 1);
        model.positions = Positions::Rotary { dims: 2, base: 12.5 };
    }),
    ("scaled_positions", |model| model.rope_scaling = Some(RopeScaling::Linear { factor: 3.0 })),
    ("as_llama", |model| {
        like_mistral(model);
        (model.window, model.kv_heads, model.mlp_bias) = (None, 4, true);
    }),
    ("as_mistral", like_mistral),
    ("as_phi3", |model| {
        like_mistral(model);
        model.positions = Positions::Rotary { dims: 2, base: 50.0 };
    }),
    ("as_gpt2", |model| {
        (model.positions, model.stable_positions) = (Positions::Learned, true);
        (model.parallel_residual, model.heads, model.kv_heads) = (false, 4, 2);
    }),
];

pub fn like_mistral(model: &mut Model) {
    (model.norm, model.gated, model.activation) = (Norm::Rms, true, Activation::Silu);
    (model.attention_bias, model.mlp_bias, model.parallel_residual) = (false, false, false);
    (model.heads, model.kv_heads, model.window) = (4, 2, Some(2));
    model.positions = Positions::Rotary { dims: 4, base: 50.0 };
}

pub fn model(change: Change) -> Model {
    let mut model = Folder::with_config(json!({})).open().unwrap().model().clone();
    (model.layers, model.vocab_multiple) = (2, VOCAB);
    change(&mut model);
    model
}

/// Large weights, fixed by their name, with biases and gains off their defaults.
pub fn weight(name: &str, shape: &[usize]) -> Tensor {
    let key = name.bytes().fold(RandomKey::new(0), |key, byte| key.child(byte.into()));
    let centre = if name.ends_with("norm.weight") { 1.0 } else { 0.0 };
    let value = |index| centre + (key.bits(index as u64) % 256) as f32 / 256.0 - 0.5;
    let values: Vec<_> = (0..shape.iter().product()).map(value).collect();
    Tensor::from_values(&values, shape, Dtype::F16)
}

/// A tokenizer in GPT-2's manner, which knows `tokens` and one merge.
pub fn gpt2_tokenizer(tokens: impl Iterator<Item = String>) -> Tokenizer {
    let folder = Folder(tempdir().unwrap());
    let tokens = tokens.chain(["ab", "<|endoftext|>"].map(String::from));
    let vocab: serde_json::Map<_, _> = tokens.zip((0..).map(|id: u32| id.into())).collect();
    folder.write("vocab.json", serde_json::to_string(&vocab).unwrap());
    folder.write("merges.txt", "a b\n");
    let [vocab, merges] = ["vocab.json", "merges.txt"].map(|name| folder.0.path().join(name));
    Tokenizer::from_gpt2_files(&vocab, &merges).unwrap()
}

fn export(model: &Model, dtype: Dtype, to: &Path) -> neox_hf::Result<&'static str> {
    let tokenizer = &gpt2_tokenizer(["a", "b"].map(String::from).into_iter());
    exporter(model, VOCAB, tokenizer, dtype).write(to, |wanted| {
        assert!(model.parameters(VOCAB).any(|own| own == *wanted), "{wanted:?}");
        Ok(weight(&wanted.path, &wanted.shape))
    })
}

/// Where to write what make_exports.py reads.
pub fn destination(scratch: &TempDir) -> PathBuf {
    env::var_os("NEOX8_KEEP_EXPORTS").map_or_else(|| scratch.path().to_owned(), PathBuf::from)
}

#[test]
fn transformers_gives_each_export_the_models_logits() {
    let scratch = tempdir().unwrap();
    let variants = VARIANTS.map(|(name, change)| {
        let (model, folder) = (model(change), destination(&scratch).join(name));
        export(&model, Dtype::F32, &folder).unwrap();
        (name, model, folder)
    });
    let recorded = read_json(&fixture("exports.json"));
    for (name, model, folder) in variants {
        let expected = &recorded[name];
        assert_eq!(
            expected["config"]["model_type"],
            name.strip_prefix("as_").unwrap_or("gpt_neox")
        );
        assert_close(&logits(&model, VOCAB, weight), &expected["logits"], name);
        // These two show that today's folder is the one that transformers was given.
        assert_eq!(read_json(&folder.join("config.json")), expected["config"], "{name}");
        assert_close(&imported_logits(&folder), &expected["logits"], name);
    }
}

#[test]
fn transformers_gives_each_exported_tokenizer_our_ids() {
    let scratch = tempdir().unwrap();
    let printable = ('!'..='~').chain('¡'..='¬').chain('®'..='\u{143}').map(String::from);
    let kinds =
        [("bytes_tokenizer", Tokenizer::bytes()), ("gpt2_tokenizer", gpt2_tokenizer(printable))];
    for (name, tokenizer) in &kinds {
        let model = &model(|model| model.max_positions = 64);
        let export = exporter(model, 512, tokenizer, Dtype::F16);
        let fetch = |Parameter { path: name, shape, .. }: &_| Ok::<_, Error>(weight(name, shape));
        export.write(&destination(&scratch).join(name), fetch).unwrap();
    }
    let recorded = read_json(&fixture("exports.json"));
    for (name, tokenizer) in kinds {
        let folder = destination(&scratch).join(name);
        let found = json!({
            "config": read_json(&folder.join("tokenizer_config.json")),
            "ids": tokenizer.encode(TEXT).unwrap(),
            "eod": tokenizer.eod(),
            "text": TEXT,
        });
        assert_eq!(found, recorded[name]);
        let imported = HfModel::from_folder(&folder).unwrap().tokenizer().unwrap();
        assert_eq!(imported.fingerprint(), tokenizer.fingerprint(), "{name}");
    }
}

#[test]
fn what_transformers_cannot_express_is_refused_with_every_reason() {
    let cases: [(Change, &[&str]); 9] = [
        (|model| (model.norm, model.gated) = (Norm::Rms, true), &["NeoX", "RMSNorm", "gated MLP"]),
        (|model| model.norm = Norm::Scale, &["ScaleNorm (`norm`)"]),
        (|model| model.activation = Activation::Softsign, &["softsign"]),
        (|model| model.positions = Positions::Learned, &["learned positions (`pos_emb`)"]),
        (|model| model.positions = Positions::Sinusoidal, &["sinusoidal"]),
        (|model| model.positions = Positions::Alibi, &["ALiBi"]),
        (|model| model.window = Some(model.max_positions - 2), &["`sliding_window_width`"]),
        (|model| model.qk_norm = true, &["`use_qk_layernorm`"]),
        (
            |model| {
                like_mistral(model);
                model.mlp_bias = true;
            },
            &["MistralForCausalLM", "`use_bias_in_mlp`"],
        ),
    ];
    let scratch = tempdir().unwrap();
    for (change, words) in cases {
        assert_refused(export(&model(change), Dtype::F32, &scratch.path().join("out")), words);
    }
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 0);
}

#[test]
fn an_export_fills_an_empty_folder_but_replaces_no_file() {
    let (scratch, model) = (tempdir().unwrap(), model(|_| {}));
    let to = scratch.path().join("out");
    fs::create_dir(&to).unwrap();
    let new = scratch.path().join("new/out");
    for folder in [&to, &new] {
        export(&model, Dtype::BF16, folder).unwrap();
        assert_eq!(fs::read_dir(folder).unwrap().count(), 6);
    }
    let permissions = |folder| fs::metadata(folder).unwrap().permissions();
    assert_eq!(permissions(&new), permissions(&to));

    assert_refused(export(&model, Dtype::F32, &to), &["out", "not empty"]);
    assert_refused(export(&model, Dtype::F32, &to.join("config.json")), &["config.json"]);
    assert_eq!(HfModel::from_folder(&to).unwrap().weights().unwrap().dtype(), Dtype::BF16);
}

#[test]
fn a_weight_that_overflows_the_type_fails_the_export_and_leaves_nothing() {
    let (scratch, tokenizer) = (tempdir().unwrap(), &Tokenizer::bytes());
    let model = model(|_| {});
    let export = exporter(&model, 512, tokenizer, Dtype::F16);
    let outcome =
        export.write(&scratch.path().join("out"), |Parameter { path, shape, .. }| match &**path {
            "final_layer_norm.bias" => Ok(Tensor::from_values(&[7e4; 16], shape, Dtype::BF16)),
            _ => Ok(weight(path, shape)),
        });
    assert_refused(outcome, &["`gpt_neox.final_layer_norm.bias`", "not finite in float16"]);
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 0);
}

#[test]
fn an_export_removes_abandoned_drafts_and_leaves_those_in_use() {
    let (scratch, model) = (tempdir().unwrap(), &model(|_| {}));
    let path = |name: &str| scratch.path().join(name);
    let abandoned = [".tmpAb3dE9.partial/files", "out/.tmp000000.partial"];
    for folder in abandoned.into_iter().chain(["mine.partial"]) {
        fs::create_dir_all(path(folder)).unwrap();
        fs::write(path(folder).join("model.safetensors"), "cut short").unwrap();
    }
    fs::write(path(".tmpAb3dE9.partial/lock"), "").unwrap();

    // The second export starts and ends while the first is at work beside it.
    let tokenizer = &Tokenizer::bytes();
    let first = exporter(model, 512, tokenizer, Dtype::F16);
    let fetch = |Parameter { path: name, shape, .. }: &_| {
        if name == "final_layer_norm.bias" {
            export(model, Dtype::F16, &path("out"))?;
        }
        Ok::<_, Error>(weight(name, shape))
    };
    first.write(&path("first"), fetch).unwrap();
    let count = |folder| fs::read_dir(path(folder)).unwrap().count();
    assert_eq!(["", "first", "out", "mine.partial"].map(count), [3, 6, 6, 1]);
}

#[test]
fn an_export_that_was_killed_as_its_files_moved_out_is_completed() {
    let (scratch, model) = (tempdir().unwrap(), &model(|_| {}));
    let (to, left) = (scratch.path(), scratch.path().join(".tmpAb3dE9.partial/whole"));
    export(model, Dtype::F16, to).unwrap();
    fs::create_dir_all(&left).unwrap();
    fs::rename(to.join("config.json"), left.join("config.json")).unwrap();
    assert_refused(export(model, Dtype::F32, to), &["not empty"]);
    assert_eq!(fs::read_dir(to).unwrap().count(), 6);
    assert_eq!(HfModel::from_folder(to).unwrap().weights().unwrap().dtype(), Dtype::F16);
}
