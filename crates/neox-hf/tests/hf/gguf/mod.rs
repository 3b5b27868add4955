//! GGUF files, against the digests of those that make_gguf.py has checked with llama.cpp.

mod models;
mod tokenizers;

use std::path::{Path, PathBuf};
use std::{env, fs};

use neox_config::{Parameter, Role};
use neox_data::Tokenizer;
use neox_hf::{Dtype, Error, GgmlType, GgufExport, GgufSummary, HfModel, Tensor};
use neox_model::RandomKey;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::{TempDir, tempdir};

use crate::support::*;

/// A tiny model of the family `kind`. `changes` replaces keys of its config.
fn model(kind: &str, changes: Value) -> HfModel {
    let mut config = json!({
        "model_type": kind, "vocab_size": 320, "hidden_size": 32, "intermediate_size": 64,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": 64,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let folder = Folder(tempdir().unwrap());
    folder.write("config.json", config.to_string());
    folder.open().unwrap()
}

/// Large weights, fixed by their name. They take so few values that quantising meets ties, and a
/// matrix begins with a block of zeros.
fn weight(Parameter { path, shape, role, .. }: &Parameter) -> Result<Tensor, Error> {
    let key = path.bytes().fold(RandomKey::new(0), |key, byte| key.child(byte.into()));
    let centre = if *role == Role::Gain { 1.0 } else { 0.0 };
    let value = |index| match *role == Role::Matrix && index < 32 {
        true => 0.0,
        false => centre + (key.bits(index as u64) % 65) as f32 / 64.0 - 0.5,
    };
    let values: Vec<_> = (0..shape.iter().product()).map(value).collect();
    Ok(Tensor::from_values(&values, shape, Dtype::F16))
}

fn export<'a>(model: &'a HfModel, tokenizer: &'a Tokenizer, ggml_type: GgmlType) -> GgufExport<'a> {
    GgufExport { model: model.model(), vocab: model.vocab(), tokenizer, ggml_type }
}

/// A refusal must leave nothing behind.
fn attempt(model: &HfModel, tokenizer: &Tokenizer) -> Result<GgufSummary, Error> {
    let folder = tempdir().unwrap();
    let outcome =
        export(model, tokenizer, GgmlType::F16).write(&folder.path().join("m.gguf"), weight);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), usize::from(outcome.is_ok()));
    outcome
}

/// Where a test writes the files that make_gguf.py checks.
struct Checked {
    scratch: TempDir,
    /// Set only while the fixture is being made.
    kept: Option<PathBuf>,
    verified: Value,
}

impl Checked {
    fn new() -> Self {
        let kept = env::var_os("NEOX8_KEEP_EXPORTS").map(PathBuf::from);
        Self { scratch: tempdir().unwrap(), kept, verified: read_json(&fixture("gguf.json")) }
    }

    fn folder(&self) -> &Path {
        self.kept.as_deref().unwrap_or(self.scratch.path())
    }

    /// Writes `name`.gguf.
    fn write(&self, name: &str, export: GgufExport) -> GgufSummary {
        export.write(&self.folder().join(format!("{name}.gguf")), weight).unwrap()
    }

    /// After all are written, so that a failure still leaves the script its files.
    fn assert_verified(&self, name: &str) {
        let bytes = fs::read(self.folder().join(format!("{name}.gguf"))).unwrap();
        let digest: String =
            Sha256::digest(bytes)[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(digest, self.verified[name]["digest"], "{name} has changed; see make_gguf.py");
    }
}

#[test]
fn every_type_is_the_reference_quantisers() {
    let (checked, tokenizer) = (Checked::new(), Tokenizer::bytes());
    let types = [GgmlType::F32, GgmlType::F16, GgmlType::BF16, GgmlType::Q8_0, GgmlType::Q4_0];
    let mut names = Vec::new();
    for (kind, changes, unfit) in [
        ("gpt_neox", json!({}), false),
        ("llama", json!({ "intermediate_size": 40, "tie_word_embeddings": true }), true),
    ] {
        let model = model(kind, changes);
        for ggml_type in types {
            names.push(format!("type-{kind}-{ggml_type}"));
            let GgufSummary { notes, .. } =
                checked.write(&names[names.len() - 1], export(&model, &tokenizer, ggml_type));
            let is_told =
                notes.concat().contains("stay in F16: 2, such as `blk.0.ffn_down.weight`");
            assert_eq!(is_told, unfit && ggml_type.dtype().is_none(), "{notes:?}");
        }
    }
    names.iter().for_each(|name| checked.assert_verified(name));
}

#[test]
fn a_value_that_a_type_cannot_hold_names_its_tensor_and_leaves_nothing() {
    let (model, tokenizer, folder) =
        (model("llama", json!({})), Tokenizer::bytes(), tempdir().unwrap());
    for (ggml_type, value) in [
        (GgmlType::F32, f32::NAN),
        (GgmlType::F16, 7e4),
        (GgmlType::Q8_0, f32::NAN),
        (GgmlType::Q8_0, 7e4 * 127.0),
        (GgmlType::Q4_0, f32::NEG_INFINITY),
        (GgmlType::Q4_0, 7e4 * 8.0),
    ] {
        let fetch = |parameter: &Parameter| {
            let mut values = weight(parameter)?.values();
            if parameter.path == "layers.1.attention.dense.weight" {
                values[40] = value;
            }
            Ok(Tensor::from_values(&values, &parameter.shape, Dtype::F32))
        };
        let outcome =
            export(&model, &tokenizer, ggml_type).write(&folder.path().join("m.gguf"), fetch);
        assert_refused(
            outcome,
            &["`blk.1.attn_output.weight`", &format!("not finite in {ggml_type}")],
        );
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}

#[test]
fn a_file_is_never_replaced_even_if_it_appears_meanwhile() {
    let (model, tokenizer, folder) =
        (model("llama", json!({})), Tokenizer::bytes(), tempdir().unwrap());
    let (export, to) = (export(&model, &tokenizer, GgmlType::F16), folder.path().join("m.gguf"));
    let intrude = |parameter: &Parameter| {
        fs::write(&to, "mine").unwrap();
        weight(parameter)
    };
    assert!(matches!(export.write(&to, intrude), Err(Error::Write { .. })));
    assert_refused(export.write(&to, weight), &["m.gguf", "exists already"]);
    assert_eq!(fs::read_to_string(&to).unwrap(), "mine");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
