//! The two passes of a step: measure the gradients, then update or skip.

use std::collections::HashSet;

use burn::module::{Module, Param, ParamId};
use burn::optim::{GradientsParams, LearningRate};
use burn::tensor::Tensor;
use lowbit_kernels::sum_of_squares;

use super::{GradientSums, MixedPrecision, Replaced};
use crate::error::{Error, require};
use crate::parameters::{
    ParameterMapper, ParameterVisitor, map_parameters, replace_value, visit_parameters,
};

/// What one call of [`MixedPrecision::step`] saw and did.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// The mean of the micro batches' losses; NaN if none was noted.
    pub loss: f64,
    /// The scale that the step's gradients carried.
    pub loss_scale: f64,
    /// Whether the weights moved.
    pub outcome: StepOutcome,
}

/// Whether a step moved the weights.
#[derive(Clone, Debug, PartialEq)]
pub enum StepOutcome {
    /// It did.
    Applied {
        /// The L2 norm of all gradients, without the loss scale and before clipping.
        gradient_norm: f64,
        /// Parameters whose weight or state had to be copied first, because a clone of the
        /// module or the optimizer still refers to it.
        copied: usize,
    },
    /// A gradient was not finite. No weight, moment or update count changed.
    Skipped {
        /// The path of the first such parameter.
        parameter: String,
    },
}

impl MixedPrecision {
    /// Updates `module` in place, unless a gradient is not finite, and moves the loss scale.
    ///
    /// A parameter with no gradient is left alone. On an error nothing has been updated, and the
    /// master weights are still in the optimizer.
    pub fn step<M: Module>(
        &mut self,
        lr: LearningRate,
        module: M,
        gradients: GradientSums,
    ) -> Result<(M, StepReport), Error> {
        require("lr", lr, lr >= 0.0, "at least 0")?;
        let GradientSums { mut sums, losses, loss_scale, .. } = gradients;
        let mut measure =
            Measure { sums: &sums, seen: HashSet::new(), paths: Vec::new(), squares: Vec::new() };
        visit_parameters(&module, &mut measure);
        let Measure { paths, squares, .. } = measure;
        if paths.is_empty() {
            return Err(Error::NoGradients);
        }
        if let Some(path) = paths.iter().find(|path| !self.states.contains_key(*path)) {
            return Err(Error::state(
                path,
                "is missing: the parameter was frozen or absent at `init`",
            ));
        }

        let values: Vec<f64> = Tensor::cat([squares, losses].concat(), 0)
            .try_into_vec_as()
            .map_err(|error| Error::Device(error.to_string()))?;
        let (squares, losses) = values.split_at(paths.len());
        let loss = losses.iter().sum::<f64>() / losses.len() as f64;
        let report = |outcome| StepReport { loss, loss_scale, outcome };

        let overflow = squares.iter().position(|sum| !sum.is_finite());
        self.scaler.update(overflow.is_some());
        if let Some(index) = overflow {
            return Ok((module, report(StepOutcome::Skipped { parameter: paths[index].clone() })));
        }

        let gradient_norm = squares.iter().sum::<f64>().sqrt() / loss_scale;
        let excess = self.clip_norm.map_or(1.0, |bound| ((gradient_norm + 1e-6) / bound).max(1.0));
        let mut update = Update {
            optimizer: self,
            sums: &mut sums,
            lr,
            gradient_factor: 1.0 / (loss_scale * excess),
            done: Replaced::default(),
            copied: 0,
        };
        let module = map_parameters(module, &mut update);
        let copied = update.copied;
        self.updates += 1;
        Ok((module, report(StepOutcome::Applied { gradient_norm, copied })))
    }
}

struct Measure<'a> {
    sums: &'a GradientsParams,
    seen: HashSet<ParamId>,
    paths: Vec<String>,
    squares: Vec<Tensor<1>>,
}

impl ParameterVisitor for Measure<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        if let Some(grad) = self.sums.get::<D>(param.id)
            && self.seen.insert(param.id)
        {
            self.paths.push(path.to_owned());
            self.squares.push(sum_of_squares(grad));
        }
    }
}

struct Update<'a> {
    optimizer: &'a mut MixedPrecision,
    sums: &'a mut GradientsParams,
    lr: LearningRate,
    gradient_factor: f64,
    done: Replaced,
    copied: usize,
}

impl ParameterMapper for Update<'_> {
    fn map<const D: usize>(&mut self, path: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.done.once(param, |param| {
            let Some(grad) = self.sums.remove::<D>(param.id) else {
                return param;
            };
            let MixedPrecision { adam, states, .. } = self.optimizer;
            let adam = if D < 2 { &adam.without_decay() } else { &*adam };
            let (path, state) = states.remove_entry(path).expect("the first pass found it");
            replace_value(param, |weight| {
                self.copied += usize::from(!(weight.can_mut() && state.is_unshared()));
                let (weight, state) =
                    adam.update(self.lr, weight, grad, self.gradient_factor, state);
                states.insert(path, state);
                weight
            })
        })
    }
}
