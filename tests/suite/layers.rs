//! Each of GPT-NeoX's dense layer kinds against plain PyTorch, from `fixtures/make_layers.py`.

use std::collections::HashMap;

use burn::module::Module;
use burn::tensor::{DType, Device, TensorData};
use burn_lowbit::*;
use neox_config::{Activation, Model, Norm, Parameter, Positions};
use neox_model::{GptNeox, GptNeoxConfig, RandomKey, TokenBatch};

use crate::model::{accumulate, gradients, tiny_model, weights};
use crate::support::*;

on_every_backend!(layer_kinds_match_pytorch);

const VOCAB: usize = 16;
const POSITIONS: usize = 12;

#[rustfmt::skip]
fn kinds() -> [(&'static str, Model); 9] {
    use Activation::*;
    use Positions::{Alibi, Learned, Sinusoidal};

    let rotary = |dims| Positions::Rotary { dims, base: 10_000.0 };
    let plain = |activation| Model {
        hidden: 12, intermediate: 8, heads: 3, kv_heads: 3, positions: rotary(4),
        norm_epsilon: 1e-3, activation, ..tiny_model()
    };
    let gated = |activation| Model { gated: true, ..plain(activation) };
    [
        ("swiglu", Model {
            norm: Norm::Rms, heads: 6, kv_heads: 2, positions: rotary(2), window: Some(4),
            attention_bias: false, mlp_bias: false, ..gated(Silu)
        }),
        ("geglu", Model {
            norm: Norm::Scale, positions: Alibi, kv_heads: 1, qk_norm: true,
            parallel_residual: true, shared_norm: true, ..gated(Gelu)
        }),
        ("reglu", Model {
            norm: Norm::NonParametric, positions: Sinusoidal, qk_norm: true, attention_bias: false,
            ..gated(Relu)
        }),
        ("glu", Model { qk_norm: true, parallel_residual: true, mlp_bias: false, ..gated(Sigmoid) }),
        ("bilinear", Model {
            norm: Norm::Rms, heads: 6, positions: rotary(2), qk_norm: true, ..gated(Identity)
        }),
        ("relu", Model {
            norm: Norm::Layer { bias: false }, positions: Alibi, heads: 6, kv_heads: 6,
            window: Some(1), ..plain(Relu)
        }),
        ("softsign", Model {
            positions: Learned, parallel_residual: true, shared_norm: true, ..plain(Softsign)
        }),
        ("silu", Model { norm: Norm::Scale, positions: Sinusoidal, ..plain(Silu) }),
        ("mish", Model {
            norm: Norm::NonParametric, positions: Positions::None, parallel_residual: true,
            ..plain(Mish)
        }),
    ]
}

struct Reference(HashMap<String, TensorData>);

impl Reference {
    fn model(
        &self,
        name: &str,
        config: &Model,
        precision: Precision,
        device: &Device,
    ) -> (GptNeox, Lowbit) {
        let fetch = |Parameter { path, .. }: &_| {
            self.0.get(&format!("{name}.start.{path}")).cloned().ok_or(path.to_owned())
        };
        let model =
            GptNeoxConfig::new(config, VOCAB).load(&device.clone().autodiff(), fetch).unwrap();
        let settings = LowbitConfig::new(AdamConfig::new()).with_precision(precision);
        settings.with_loss_scale(Some(LossScalerConfig::fixed(64.0))).init(model).unwrap()
    }

    fn tokens(&self) -> Vec<u32> {
        self.0["tokens"].iter().collect()
    }

    fn floats(&self, name: &str, what: &str) -> Vec<f32> {
        floats(&self.0[&format!("{name}.{what}")])
    }

    fn check(&self, name: &str, config: &Model, dtype: DType, device: &Device) {
        let [of_logits, of_loss, of_gradients] =
            if dtype == DType::F16 { [5e-3, 3e-4, 1e-2] } else { [3e-6, 1e-6, 6e-5] };
        let (model, optimizer) = self.model(name, config, precision(dtype), device);
        let what = |part: &str| format!("{name} in {dtype:?}: {part}");
        let counted: Vec<bool> = self.0["counted"].iter::<u8>().map(|flag| flag == 1).collect();
        let batch = TokenBatch::masked(&self.tokens(), &counted, POSITIONS, device);
        let logits = self.floats(name, "logits");
        assert_close(&values(&model.logits(&batch.inputs)), &logits, of_logits, &what("logits"));
        assert_close(
            &values(&model.loss(&batch, None)),
            &self.floats(name, "loss"),
            of_loss,
            &what("loss"),
        );

        let mut sums = optimizer.begin_step(1);
        accumulate(&model, &batch, RandomKey::new(0), Some(1), &mut sums);
        let (ours, prefix) = (gradients(&model, &sums), format!("{name}.grad."));
        assert_eq!(ours.len(), self.0.keys().filter(|key| key.starts_with(&prefix)).count());
        let mut pairs: Vec<_> = (ours.into_iter())
            .map(|(path, ours)| (ours, self.floats(name, &format!("grad.{path}")), path))
            .collect();
        // A scale norm's one gain has a gradient of terms that cancel, so their rounding is large
        // beside it. The FP32 pass checks each tensor on its own.
        if dtype == DType::F16 {
            let (ours, theirs): (Vec<_>, Vec<_>) =
                pairs.into_iter().map(|(a, b, _)| (a, b)).unzip();
            pairs = vec![(ours.concat(), theirs.concat(), "gradients".to_owned())];
        }
        for (ours, theirs, path) in pairs {
            assert_close(&ours, &theirs, of_gradients, &what(&path));
        }

        // A prompt, single tokens, and several at once.
        let (mut decoder, tokens) = (model.decoder(), self.tokens());
        let text = decoder.begin(POSITIONS);
        for end in [3, 4, 5, 11, 12] {
            let next = values(&decoder.feed(&[(text, &tokens[decoder.positions(text)..end])]));
            assert_close(
                &next,
                &logits[(end - 1) * VOCAB..][..VOCAB],
                of_logits,
                &what("decoding"),
            );
        }
    }
}

/// The other backends compile every kernel anew for each kind, so they take the two that between
/// them reach each new operation.
fn layer_kinds_match_pytorch(target: &Target) {
    let (reference, device) = (Reference(fixture("layers")), &target.device);
    let count =
        if *device == Device::flex() || lowbit_kernels::is_gpu(device) { kinds().len() } else { 2 };
    for (name, config) in &kinds()[..count] {
        reference.check(name, config, DType::F32, device);
        if count > 2 {
            reference.check(name, config, DType::F16, device);
        }
    }
}

#[test]
fn the_list_of_parameters_is_that_of_the_built_model_in_its_order() {
    let learned = Model { positions: Positions::Learned, tied_head: true, ..tiny_model() };
    let stable = ("stable", Model { stable_tokens: true, stable_positions: true, ..learned });
    for (name, config) in kinds().into_iter().chain([stable]) {
        let model = GptNeoxConfig::new(&config, VOCAB).init(RandomKey::new(0), &Device::flex());
        let built: Vec<_> =
            weights(&model).into_iter().map(|(path, it)| (path, it.len())).collect();
        let listed: Vec<_> =
            config.parameters(VOCAB).map(|it| (it.path.clone(), it.elements())).collect();
        assert_eq!(built, listed, "{name}");
        assert_eq!(config.parameter_count(VOCAB), model.num_params() as u128, "{name}");
    }
}

#[test]
fn loading_stops_at_the_first_fault() {
    let mut asked = 0;
    let outcome = GptNeoxConfig::new(&tiny_model(), VOCAB).load(&Device::flex(), |parameter| {
        asked += 1;
        Err(parameter.path.clone())
    });
    assert_eq!((outcome.unwrap_err().as_str(), asked), ("embed_in.weight", 1));
}

#[test]
fn a_batch_with_no_counted_target_has_no_loss_and_no_gradient() {
    let (reference, device, [(name, config), ..]) =
        (Reference(fixture("layers")), Device::flex(), kinds());
    let (model, optimizer) = reference.model(name, &config, Precision::Fp16, &device);
    let batch =
        TokenBatch::masked(&reference.tokens(), &[false; 2 * POSITIONS], POSITIONS, &device);
    let mut sums = optimizer.begin_step(1);
    accumulate(&model, &batch, RandomKey::new(0), None, &mut sums);
    assert_eq!(values(&model.loss(&batch, None)), [0.0]);
    assert!(gradients(&model, &sums).iter().flat_map(|(_, grads)| grads).all(|&grad| grad == 0.0));
}
