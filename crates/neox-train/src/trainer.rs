//! A model with its optimizer, and one training step.

use burn::tensor::Device;
use burn_lowbit::{
    AdamConfig, GradientSums, LossScalerConfig, MixedPrecision, MixedPrecisionConfig, StateFormat,
    StepReport,
};
use neox_config::{LossScale, OptimizerState, Precision, Run};
use neox_model::{GptNeox, RandomKey, TokenBatch};

use crate::Error;

/// The random streams under a run's seed.
const INIT: u64 = 0;
const DROPOUT: u64 = 1;

/// A model and its optimizer, set up as a run describes.
#[derive(Debug)]
pub struct Trainer {
    /// The model, in the run's precision.
    pub model: GptNeox,
    /// Its master weights, moments and loss scale.
    pub optimizer: MixedPrecision,
    dropout: RandomKey,
    recompute_layers: Option<usize>,
}

impl Trainer {
    /// A freshly initialised model with `vocab` rows in its token table.
    pub fn new(run: &Run, vocab: usize, device: &Device) -> Result<Self, Error> {
        let key = RandomKey::new(run.seed.into()).child(INIT);
        let model = GptNeox::new(&run.model, vocab, key, &device.clone().autodiff());
        let (model, optimizer) = optimizer_config(run).init(model)?;
        Ok(Self::from_parts(run, model, optimizer))
    }

    pub(crate) fn from_parts(run: &Run, model: GptNeox, optimizer: MixedPrecision) -> Self {
        let dropout = RandomKey::new(run.seed.into()).child(DROPOUT);
        Self { model, optimizer, dropout, recompute_layers: run.recompute_layers }
    }

    /// The gradients of step number `step`, which keys the dropout masks.
    pub fn gradients(&self, step: u64, micro_batches: &[TokenBatch]) -> GradientSums {
        let mut sums = self.optimizer.begin_step(micro_batches.len());
        for (batch, index) in micro_batches.iter().zip(0..) {
            let noise = self.dropout.child(step).child(index);
            self.model.accumulate_gradients(batch, noise, self.recompute_layers, &mut sums);
        }
        sums
    }

    /// Applies the gradients in place, or skips the step if they overflowed.
    pub fn update(mut self, lr: f64, gradients: GradientSums) -> Result<(Self, StepReport), Error> {
        let report;
        (self.model, report) = self.optimizer.step(lr, self.model, gradients)?;
        Ok((self, report))
    }
}

pub(crate) fn optimizer_config(run: &Run) -> MixedPrecisionConfig {
    let settings = run.optimizer;
    let adam = AdamConfig::new()
        .with_beta_1(settings.betas[0])
        .with_beta_2(settings.betas[1])
        .with_epsilon(settings.epsilon)
        .with_weight_decay(settings.weight_decay)
        .with_state(match settings.state {
            OptimizerState::Bits32 => StateFormat::Float32,
            OptimizerState::Bits8 => StateFormat::Dynamic8,
        });
    let (precision, loss_scale) = match run.precision {
        Precision::Fp32 => (burn_lowbit::Precision::Fp32, None),
        Precision::Bf16 => (burn_lowbit::Precision::Bf16, None),
        Precision::Fp16(scale) => (burn_lowbit::Precision::Fp16, Some(scaler_config(scale))),
    };
    MixedPrecisionConfig::new(precision, adam)
        .with_loss_scale(loss_scale)
        .with_clip_norm(settings.clip_norm)
        .with_fp32_gradients(settings.fp32_gradients)
}

fn scaler_config(scale: LossScale) -> LossScalerConfig {
    match scale {
        LossScale::Static(scale) => LossScalerConfig::fixed(scale),
        LossScale::Dynamic { initial, window, hysteresis, consecutive_hysteresis, minimum } => {
            LossScalerConfig {
                initial,
                dynamic: true,
                window,
                hysteresis,
                consecutive_hysteresis,
                minimum,
            }
        }
    }
}
