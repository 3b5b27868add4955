//! Model folders to change, and logits to compare.

use std::convert::Infallible;
use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::{fs, io};

use burn::tensor::{Device, TensorData};
use neox_config::Model;
use neox_data::Tokenizer;
use neox_hf::{
    Dtype, Export, HfModel, Safetensors, Tensor, TensorInfo, Weights, write_safetensors,
};
use neox_model::{GptNeoxConfig, TokenBatch};
use serde_json::Value;
use tempfile::TempDir;

/// What the fixtures' scripts give transformers, and one more as the last target.
pub const TOKENS: [u32; 7] = [3, 1, 4, 1, 5, 9, 0];

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/hf/fixtures").join(name)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// A scratch folder that starts with the tiny model's `config.json`.
pub struct Folder(pub TempDir);

impl Folder {
    /// `changes` replaces keys of the config.
    pub fn with_config(changes: Value) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        let mut config = read_json(&fixture("config.json"));
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        folder.write("config.json", config.to_string());
        folder
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    pub fn copy(&self, fixture_name: &str, name: &str) {
        self.write(name, fs::read(fixture(fixture_name)).unwrap());
    }

    pub fn write_tensors(&self, name: &str, tensors: &[(String, Tensor)]) {
        let describe = |(name, tensor): &(String, Tensor)| TensorInfo {
            name: name.clone(),
            dtype: tensor.dtype,
            shape: tensor.shape.clone(),
        };
        let infos: Vec<_> = tensors.iter().map(describe).collect();
        let fetch = |index: usize| io::Result::Ok(&tensors[index].1.bytes);
        write_safetensors(&self.0.path().join(name), &infos, fetch).unwrap();
    }

    pub fn open(&self) -> neox_hf::Result<HfModel> {
        HfModel::from_folder(self.0.path())
    }

    pub fn weights(&self) -> neox_hf::Result<Weights> {
        self.open()?.weights()
    }
}

/// The tiny model's tensors, under the names that transformers saved them by.
pub fn published_tensors() -> Vec<(String, Tensor)> {
    let file = Safetensors::open(&fixture("model.safetensors")).unwrap();
    file.names().into_iter().map(|name| (name.clone(), file.read(&name).unwrap())).collect()
}

pub fn exporter<'a>(
    model: &'a Model,
    vocab: usize,
    tokenizer: &'a Tokenizer,
    dtype: Dtype,
) -> Export<'a> {
    Export { model, vocab, tokenizer, dtype, shard_bytes: u64::MAX, card: "" }
}

/// neox8's logits for the fixtures' tokens.
pub fn logits(model: &Model, vocab: usize, fetch: impl Fn(&str, &[usize]) -> Tensor) -> Vec<f32> {
    let device = Device::flex();
    let fetch = |neox_config::Parameter { path, shape, .. }: &_| {
        Ok::<_, Infallible>(TensorData::new(fetch(path, shape).values(), shape.to_vec()))
    };
    let Ok(model) = GptNeoxConfig::new(model, vocab).load(&device, fetch);
    let batch = TokenBatch::new(&TOKENS, TOKENS.len() - 1, &device);
    model.logits(&batch.inputs).try_into_vec_as().unwrap()
}

pub fn imported_logits(folder: &Path) -> Vec<f32> {
    let model = HfModel::from_folder(folder).unwrap();
    let weights = model.weights().unwrap();
    logits(model.model(), model.vocab(), |name, _| weights.read(name).unwrap())
}

#[track_caller]
pub fn assert_close(found: &[f32], expected: &Value, what: &str) {
    let expected: Vec<f32> = serde_json::from_value(expected.clone()).unwrap();
    assert_eq!(found.len(), expected.len(), "{what}");
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() < 5e-5, "{what}: {found} against {expected}");
    }
}

#[track_caller]
pub fn assert_refused(outcome: neox_hf::Result<impl Debug>, words: &[&str]) {
    let error = outcome.unwrap_err();
    assert!(error.is_bad_input(), "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
}
