//! Adam with decoupled weight decay, over 8-bit or 32-bit state.

mod state;

use burn::config::Config;
use burn::optim::{LearningRate, ModuleOptimizer, Optimizer};
use burn::tensor::{Device, Tensor};
use lowbit_kernels::{AdamStep, adam_step};

use crate::error::{Error, require};
pub use state::{AdamState, StateTensor};

/// How an optimizer's moments are stored.
#[derive(Config, Debug, Copy, PartialEq, Eq)]
pub enum StateFormat {
    /// FP32: 8 bytes a parameter for Adam.
    Float32,
    /// bitsandbytes' dynamic maps in blocks of [`BLOCK_SIZE`](crate::BLOCK_SIZE): 2.03 bytes a
    /// parameter for Adam.
    Dynamic8,
}

/// Adam as in PyTorch and bitsandbytes; with a weight decay it is AdamW.
#[derive(Config, Debug, Copy, PartialEq)]
pub struct AdamConfig {
    /// How much of the gradient's running mean a step keeps.
    #[config(default = 0.9)]
    pub beta_1: f64,
    /// How much of the squared gradient's running mean a step keeps.
    #[config(default = 0.999)]
    pub beta_2: f64,
    /// Added to the root of the second moment.
    #[config(default = 1e-8)]
    pub epsilon: f64,
    /// A weight shrinks by the learning rate times this, before its update.
    #[config(default = 0.0)]
    pub weight_decay: f64,
    /// How the moments are stored.
    #[config(default = "StateFormat::Dynamic8")]
    pub state: StateFormat,
    /// Tensors with fewer elements keep 32-bit state, as in bitsandbytes. They are mostly norms
    /// and biases, which cost little memory and are sensitive.
    #[config(default = 4096)]
    pub min_quantized_len: usize,
}

impl AdamConfig {
    /// An optimizer for a whole module, to use wherever Burn's own would go.
    pub fn init(&self) -> Result<ModuleOptimizer, Error> {
        self.build().map(ModuleOptimizer::from)
    }

    /// The optimizer of single tensors.
    pub fn build(&self) -> Result<Adam, Error> {
        for (name, beta) in [("beta_1", self.beta_1), ("beta_2", self.beta_2)] {
            require(name, beta, (0.0..1.0).contains(&beta), "at least 0 and below 1")?;
        }
        // Without it, a weight whose gradient has always been zero would divide 0 by 0.
        require("epsilon", self.epsilon, self.epsilon >= 1e-30, "at least 1e-30")?;
        require("weight_decay", self.weight_decay, self.weight_decay >= 0.0, "at least 0")?;
        Ok(Adam { config: *self })
    }
}

/// Steps one tensor with one fused kernel; made by [`AdamConfig`].
///
/// A 16-bit weight gets an FP32 master copy in its state, so that small updates add up.
#[derive(Clone, Debug)]
pub struct Adam {
    config: AdamConfig,
}

impl Adam {
    /// The format that a tensor of `len` elements gets.
    pub fn format_for(&self, len: usize) -> StateFormat {
        if len < self.config.min_quantized_len { StateFormat::Float32 } else { self.config.state }
    }

    pub(crate) fn without_decay(&self) -> Self {
        Self { config: self.config.with_weight_decay(0.0) }
    }

    /// One update, with the gradient first multiplied by `gradient_factor`.
    pub(crate) fn update<const D: usize>(
        &self,
        lr: LearningRate,
        weight: Tensor<D>,
        grad: Tensor<D>,
        gradient_factor: f64,
        state: AdamState,
    ) -> (Tensor<D>, AdamState) {
        let AdamConfig { beta_1, beta_2, epsilon, weight_decay, .. } = self.config;
        let count = state.updates + 1;
        let step =
            AdamStep { lr, betas: [beta_1, beta_2], epsilon, weight_decay, count, gradient_factor };
        let (weight, master, moments) = adam_step(weight, state.master, state.moments, grad, step);
        (weight, AdamState { updates: count, master, moments })
    }
}

impl Optimizer for Adam {
    type State<const D: usize> = AdamState;

    /// # Panics
    /// If `state` is for another size or format: Burn's trait has no way to return an error.
    fn step<const D: usize>(
        &self,
        lr: LearningRate,
        tensor: Tensor<D>,
        grad: Tensor<D>,
        state: Option<AdamState>,
    ) -> (Tensor<D>, Option<AdamState>) {
        let format = self.format_for(tensor.shape().num_elements());
        let state = state.unwrap_or_else(|| AdamState::new(&tensor, tensor.dtype(), format));
        assert_eq!(
            state.format(),
            format,
            "the saved optimizer state is not in the configured format"
        );
        let (tensor, state) = self.update(lr, tensor, grad, 1.0, state);
        (tensor, Some(state))
    }

    fn to_device<const D: usize>(state: AdamState, device: &Device) -> AdamState {
        state.into_device(device)
    }
}
