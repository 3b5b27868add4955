//! `eval`, `generate` and `export`.

mod answers;
mod evaluation;
mod export;
mod families;
mod generation;
mod gguf;
mod hub;
mod int8;
mod nf4;
mod published;
mod tokens;

use neox_data::Tokenizer;
use neox_hf::{Dtype, Export, HfModel, Tensor};
use neox_model::RandomKey;
use serde_json::{Value, json};

use crate::Project;

const HIDDEN: usize = 8;
const POSITIONS: usize = 32;
const BYTE_ROWS: usize = 512;

impl Project {
    /// A Hugging Face folder whose tensors hold `value(name, index)`.
    fn write_model(
        &self,
        folder: &str,
        (tokenizer, vocab): (&Tokenizer, usize),
        value: impl Fn(&str, usize) -> f32,
    ) {
        let config = json!({
            "model_type": "gpt_neox", "hidden_size": HIDDEN, "num_attention_heads": 1,
            "num_hidden_layers": 2, "intermediate_size": 8, "max_position_embeddings": POSITIONS,
        });
        self.write_model_of(&config, folder, (tokenizer, vocab), value);
    }

    /// The same with another `config`, whose `dtype` may be `bfloat16`.
    pub fn write_model_of(
        &self,
        config: &Value,
        folder: &str,
        (tokenizer, vocab): (&Tokenizer, usize),
        value: impl Fn(&str, usize) -> f32,
    ) {
        self.write("config.json", config.to_string());
        let shape = HfModel::from_folder(&self.path("")).unwrap();
        let export = Export {
            model: shape.model(),
            vocab,
            tokenizer,
            dtype: shape.declared_dtype().unwrap_or(Dtype::F32),
            shard_bytes: u64::MAX,
            card: "",
        };
        let fetch = |neox_config::Parameter { path: name, shape, .. }: &_| {
            let values: Vec<_> = (0..shape.iter().product()).map(|at| value(name, at)).collect();
            Ok::<_, neox_hf::Error>(Tensor::from_values(&values, shape, Dtype::F32))
        };
        export.write(&self.path(folder), fetch).unwrap();
    }

    /// A model of bytes whose every logit depends on the whole text.
    fn write_random_model(&self, folder: &str) {
        self.write_model(folder, (&Tokenizer::bytes(), BYTE_ROWS), random_weight);
    }

    /// A model that gives each id `logit(id)`, whatever it reads.
    fn write_constant_model(
        &self,
        folder: &str,
        vocabulary: (&Tokenizer, usize),
        logit: impl Fn(usize) -> f32,
    ) {
        self.write_model(folder, vocabulary, |name, at| match name {
            "final_layer_norm.bias" if at == 0 => 1.0,
            "embed_out.weight" if at.is_multiple_of(HIDDEN) => logit(at / HIDDEN),
            _ => 0.0,
        });
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    /// What `eval` finds with these arguments.
    #[track_caller]
    fn score(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("eval {arguments} --json --device cpu")).stdout)
            .unwrap()
    }

    /// What `generate` prints with these arguments.
    #[track_caller]
    fn generate(&self, arguments: &str) -> String {
        self.run(&format!("generate --device cpu {arguments}")).stdout
    }

    /// The lines of a file that `generate` wrote, less their durations.
    fn samples(&self, name: &str) -> Vec<Value> {
        let row = |line| {
            let mut row: Value = serde_json::from_str(line).unwrap();
            let seconds = row.as_object_mut().unwrap().remove("duration_seconds").unwrap();
            assert!(seconds.as_f64().unwrap() > 0.0);
            row
        };
        String::from_utf8(self.read(name)).unwrap().lines().map(row).collect()
    }
}

#[track_caller]
fn assert_figure(found: &Value, expected: f64, bound: f64) {
    crate::assert_near(&[found.as_f64().unwrap()], &[expected], bound);
}

/// From -1 to 1, fixed by its tensor's name and its place there.
pub fn random_weight(name: &str, at: usize) -> f32 {
    let key = name.bytes().fold(RandomKey::new(0), |key, byte| key.child(byte.into()));
    (key.bits(at as u64) % 256) as f32 / 128.0 - 1.0
}
