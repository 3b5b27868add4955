//! Training in 16 bits over FP32 master weights.

mod gradients;
mod saved;
mod step;

use std::collections::{BTreeMap, HashMap};

use burn::config::Config;
use burn::module::{Module, Param, ParamId};
use burn::tensor::{DType, Tensor};
use lowbit_kernels::convert;

use crate::error::{Error, require};
use crate::parameters::{ParameterMapper, map_parameters, replace_value};
use crate::{Adam, AdamConfig, AdamState, LossScaler, LossScalerConfig};
pub use gradients::GradientSums;
pub use saved::Counters;
pub use step::{StepOutcome, StepReport};

/// The type of a module's weights, and so of its activations and gradients.
#[derive(Config, Debug, Copy, PartialEq, Eq)]
pub enum Precision {
    /// No master copy is needed.
    Fp32,
    /// Its narrow range calls for loss scaling.
    Fp16,
    /// FP32's range, with an eighth of FP16's resolution.
    Bf16,
}

impl Precision {
    /// The matching tensor type.
    pub fn dtype(self) -> DType {
        match self {
            Self::Fp32 => DType::F32,
            Self::Fp16 => DType::F16,
            Self::Bf16 => DType::BF16,
        }
    }
}

/// The settings of a [`MixedPrecision`] optimizer.
#[derive(Config, Debug, PartialEq)]
pub struct MixedPrecisionConfig {
    /// What the module computes in.
    pub precision: Precision,
    /// The update rule. Its weight decay spares tensors of rank 1: biases, and the gains of norms.
    pub adam: AdamConfig,
    /// Unset, FP16 gets the default dynamic scaler, and the other precisions none.
    pub loss_scale: Option<LossScalerConfig>,
    /// The bound on the L2 norm of all gradients taken together.
    pub clip_norm: Option<f64>,
    /// Whether the gradients of several micro batches are summed in FP32, at two more bytes a
    /// parameter. BF16 sums lose small terms soon.
    #[config(default = false)]
    pub fp32_gradients: bool,
}

impl MixedPrecisionConfig {
    /// Converts `module` to the chosen precision, and makes the optimizer for it.
    ///
    /// The module must be on an autodiff device. Its present values become the master weights.
    pub fn init<M: Module>(&self, module: M) -> Result<(M, MixedPrecision), Error> {
        let dtype = self.precision.dtype();
        if module.devices().iter().any(|device| !device.supports_dtype(dtype)) {
            return Err(Error::UnsupportedType(dtype));
        }
        if let Some(norm) = self.clip_norm {
            require("clip_norm", norm, norm > 0.0, "positive")?;
        }
        let default_scale = match self.precision {
            Precision::Fp16 => LossScalerConfig::new(),
            Precision::Fp32 | Precision::Bf16 => LossScalerConfig::fixed(1.0),
        };
        let mut optimizer = MixedPrecision {
            adam: self.adam.build()?,
            scaler: self.loss_scale.unwrap_or(default_scale).init()?,
            clip_norm: self.clip_norm,
            fp32_gradients: self.fp32_gradients,
            states: BTreeMap::new(),
            updates: 0,
        };
        let mut adopt = Adopt { optimizer: &mut optimizer, dtype, done: Replaced::default() };
        Ok((map_parameters(module, &mut adopt), optimizer))
    }
}

/// An optimizer for a whole module that unscales, checks and clips its gradients together.
///
/// A step reads the gradients twice: once for their norm, which also finds overflow, and once in
/// the fused update. It waits for the device once, between the two. State is kept by parameter
/// path, and all of it is allocated up front.
#[derive(Clone, Debug)]
pub struct MixedPrecision {
    adam: Adam,
    scaler: LossScaler,
    clip_norm: Option<f64>,
    fp32_gradients: bool,
    states: BTreeMap<String, AdamState>,
    updates: u64,
}

impl MixedPrecision {
    /// Empty gradient sums for a step of `micro_batches` backward passes, whose losses are
    /// averaged.
    pub fn begin_step(&self, micro_batches: usize) -> GradientSums {
        GradientSums::new(self.scaler.scale(), micro_batches.max(1), self.fp32_gradients)
    }

    /// How many steps were not skipped. Index a learning rate schedule by this, so that it waits
    /// on a skipped step.
    pub fn updates(&self) -> u64 {
        self.updates
    }

    /// The loss scaler.
    pub fn scaler(&self) -> &LossScaler {
        &self.scaler
    }

    /// Each trainable parameter's path and state.
    pub fn states(&self) -> impl Iterator<Item = (&str, &AdamState)> {
        self.states.iter().map(|(path, state)| (path.as_str(), state))
    }
}

/// Parameters that a walk has replaced, so that one which stands in two places stays one.
#[derive(Default)]
struct Replaced(HashMap<ParamId, Box<dyn std::any::Any>>);

impl Replaced {
    fn once<const D: usize>(
        &mut self,
        param: Param<Tensor<D>>,
        replace: impl FnOnce(Param<Tensor<D>>) -> Param<Tensor<D>>,
    ) -> Param<Tensor<D>> {
        if let Some(done) = self.0.get(&param.id).and_then(|done| done.downcast_ref::<Tensor<D>>())
        {
            return param.map(|_| done.clone());
        }
        let param = replace(param);
        self.0.insert(param.id, Box::new(param.val()));
        param
    }
}

struct Adopt<'a> {
    optimizer: &'a mut MixedPrecision,
    dtype: DType,
    done: Replaced,
}

impl ParameterMapper for Adopt<'_> {
    fn map<const D: usize>(&mut self, path: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.done.once(param, |param| {
            let trainable = param.is_require_grad();
            replace_value(param, |value| {
                if trainable {
                    let format = self.optimizer.adam.format_for(value.shape().num_elements());
                    let state = AdamState::new(&value, self.dtype, format);
                    self.optimizer.states.insert(path.to_owned(), state);
                }
                convert(value, self.dtype)
            })
        })
    }
}
