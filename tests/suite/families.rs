//! Parity with each family of transformers, and with peft, from `fixtures/make_families.py`.
//!
//! Errors are the largest difference in a tensor over that tensor's largest magnitude.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::{fs, io};

use burn::tensor::{DType, TensorData};
use burn_lowbit::*;
use neox_config::{Adapter, Config, Frozen, Model, Parameter, Sources};
use neox_hf::{Dtype, HfModel, TensorInfo, write_safetensors};
use neox_model::{GptNeoxConfig, RandomKey, TokenBatch};

use crate::model::{accumulate, gradients};
use crate::support::*;

on_every_backend!(each_family_has_transformers_logits_and_gradients);
on_backends!(flex, cuda: each_family_is_within_16_bit_rounding, adapters_have_pefts_logits_and_gradients);

pub const FAMILIES: [&str; 10] =
    ["llama", "llama3", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "phi3", "gpt2"];

type Tensors = HashMap<String, TensorData>;

pub fn folder(family: &str) -> PathBuf {
    Path::new(&fixtures()).join("families").join(family)
}

fn parameters(folder: &Path) -> (Model, Tensors) {
    let opened = HfModel::from_folder(folder).unwrap();
    let weights = opened.weights().unwrap();
    let read = |Parameter { path, shape, .. }| {
        let values = weights.read(&path).unwrap().values();
        (path, TensorData::new(values, shape))
    };
    (opened.model().clone(), opened.model().parameters(opened.vocab()).map(read).collect())
}

/// transformers' gradients in our layout, by importing them as if they were the weights.
fn own_gradients(family: &str, expected: &Tensors) -> Tensors {
    let scratch = tempfile::tempdir().unwrap();
    fs::copy(folder(family).join("config.json"), scratch.path().join("config.json")).unwrap();
    let describe = |(key, data): (&String, &TensorData)| {
        let name = key.strip_prefix("grad.").filter(|name| !name.contains("lora"))?.to_owned();
        Some(TensorInfo { name, dtype: Dtype::F32, shape: data.shape().to_vec() })
    };
    let infos: Vec<_> = expected.iter().filter_map(describe).collect();
    let fetch =
        |index: usize| io::Result::Ok(expected[&format!("grad.{}", infos[index].name)].as_bytes());
    write_safetensors(&scratch.path().join("model.safetensors"), &infos, fetch).unwrap();
    parameters(scratch.path()).1
}

struct Case<'a> {
    config: GptNeoxConfig<'a>,
    weights: &'a Tensors,
    tokens: &'a TensorData,
    logits: &'a TensorData,
    gradients: &'a Tensors,
}

impl Case<'_> {
    /// The error of the logits, and the largest of a gradient with its path.
    fn errors(&self, target: &Target, precision: Precision) -> (f32, (f32, String)) {
        let fetch = |it: &Parameter| Ok::<_, Infallible>(self.weights[&it.path].clone());
        let Ok(model) = self.config.load(&target.device.clone().autodiff(), fetch);
        let (model, optimizer) = LowbitConfig::new(AdamConfig::new())
            .with_precision(precision)
            .with_loss_scale(Some(LossScalerConfig::fixed(256.0)))
            .init(model)
            .unwrap();
        let tokens: Vec<u32> = self.tokens.iter().collect();
        let batch = TokenBatch::new(&tokens, self.tokens.shape()[1] - 1, &target.device);
        let mut sums = optimizer.begin_step(1);
        accumulate(&model, &batch, RandomKey::new(0), None, &mut sums);
        let found = gradients(&model, &sums);
        assert_eq!(found.len(), self.gradients.len());
        let errors = found
            .into_iter()
            .map(|(path, ours)| (relative_error(&ours, &floats(&self.gradients[&path])), path));
        let worst = errors.max_by(|a, b| a.0.abs().total_cmp(&b.0.abs())).unwrap();
        (relative_error(&values(&model.logits(&batch.inputs)), &floats(self.logits)), worst)
    }

    fn check(&self, family: &str, target: &Target, precision: Precision, bounds: [f32; 2]) {
        let (logits, (gradient, path)) = self.errors(target, precision);
        println!("{family} {precision:?}: logits {logits:.1e}, {path} {gradient:.1e}");
        assert!(logits <= bounds[0], "{family}: the logits are off by {logits:e}");
        assert!(gradient <= bounds[1], "{family}: the gradient of {path} is off by {gradient:e}");
    }
}

fn compare(target: &Target, precision: Precision, bounds: [f32; 2]) {
    for family in FAMILIES {
        let (expected, (model, weights)) =
            (fixture(&format!("families/{family}/expected")), parameters(&folder(family)));
        let case = Case {
            config: GptNeoxConfig::new(&model, model.vocab_multiple),
            weights: &weights,
            tokens: &expected["tokens"],
            logits: &expected["logits"],
            gradients: &own_gradients(family, &expected),
        };
        case.check(family, target, precision, bounds);
    }
}

const FP32: [f32; 2] = [8e-6, 1e-5];

fn each_family_has_transformers_logits_and_gradients(target: &Target) {
    compare(target, Precision::Fp32, FP32);
}

fn each_family_is_within_16_bit_rounding(target: &Target) {
    compare(target, Precision::Fp16, [5e-3, 1.5e-2]);
    if target.dtypes.contains(&DType::BF16) {
        compare(target, Precision::Bf16, [4e-2, 1.2e-1]);
    }
}

/// LoRA over floats, on the layers that peft's `adapter` has.
fn frozen(model: &Model, adapter: &Tensors) -> Frozen {
    let targets: Vec<_> = adapter.keys().filter_map(|key| key.rsplit('.').nth(2)).collect();
    let yaml = format!(
        "{{quantization: {{lora: {{rank: 2, alpha: 3, base: float, targets: {targets:?}}}}}, train_iters: 1,
          train_micro_batch_size_per_gpu: 1, optimizer: {{type: Adam, params: {{lr: 1}}}}, data_path: unread}}"
    );
    let sources = Sources { tokenizer: Some("bytes".into()), ..Sources::default() };
    let config = Config::load_text("lora.yml", &yaml, &sources).unwrap();
    config
        .with_model("base", model, model.vocab_multiple, None)
        .unwrap()
        .run()
        .unwrap()
        .frozen
        .unwrap()
}

fn adapters_have_pefts_logits_and_gradients(target: &Target) {
    for family in FAMILIES {
        let [expected, theirs] =
            ["expected", "adapter_model"].map(|it| fixture(&format!("families/{family}/{it}")));
        let (model, mut weights) = parameters(&folder(family));
        let (frozen, mut gradients) = (frozen(&model, &theirs), Tensors::new());
        for matrix in model.parameters(0) {
            for Adapter { a, b, part } in frozen.adapters(&matrix) {
                let layer = &part.as_ref().unwrap_or(&matrix.projections[0]).layer;
                for (letter, Parameter { path, .. }) in [('A', a), ('B', b)] {
                    let name = format!("base_model.model.{layer}.lora_{letter}.weight");
                    gradients.insert(path.clone(), expected[&format!("grad.{name}")].clone());
                    weights.insert(path, theirs[&name].clone());
                }
            }
        }
        assert_eq!(gradients.len(), theirs.len(), "{family}");
        let case = Case {
            config: GptNeoxConfig {
                frozen: Some(&frozen),
                ..GptNeoxConfig::new(&model, model.vocab_multiple)
            },
            weights: &weights,
            tokens: &expected["tokens"],
            logits: &expected["adapted_logits"],
            gradients: &gradients,
        };
        case.check(family, target, Precision::Fp32, FP32);
    }
}
