//! A step: once the gradients are measured, it updates or skips.

use std::collections::HashMap;

use burn::module::{Module, Param, ParamId};
use burn::optim::GradientsParams;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::Tensor;
use lowbit_kernels::{Collective, Gate, ParameterState, VectorUpdate, padded};

use super::measure::Verdict;
use super::{GradientSums, Lowbit};
use crate::error::{Error, Failed};
use crate::monitor::{Reading, Warning};
use crate::parallel::Buckets;
use crate::parameters::{ParameterMapper, map_once, replace_value};

/// What one call of [`Lowbit::step`] saw and did.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// The mean of the micro batches' losses, on all replicas; NaN if none was noted.
    pub loss: f64,
    /// The scale that the step's gradients carried.
    pub loss_scale: f64,
    /// Whether the weights moved.
    pub outcome: StepOutcome,
    /// What low precision cost, if the [monitor](crate::LowbitConfig::monitor) read this step.
    pub reading: Option<Reading>,
    /// What it has found wrong for the first time.
    pub warnings: Vec<Warning>,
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

impl Lowbit {
    /// Updates `module` in place, unless a gradient is not finite, and moves the loss scale.
    ///
    /// `lr` is a number, or what one of Burn's schedulers returns. A parameter with no gradient is
    /// left alone, and does not decay.
    ///
    /// # Errors
    /// If the module or the gradients are not this optimizer's, or training has diverged. No weight
    /// or moment has changed then, and the module comes back with the error. Also if the device fails.
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        module: M,
        mut gradients: GradientSums,
    ) -> Result<(M, StepReport), Failed<M>> {
        let (lr, loss_scale) = (lr.into(), gradients.loss_scale);
        gradients.finish(&module);
        let measurement = match self.measure(&lr, &module, &gradients) {
            Ok(measurement) => measurement,
            Err(error) => return Err(Failed::new(error, module)),
        };
        // Behind a gate, the updates need not wait for the verdict. A reading must come before them.
        let mut before = Vec::new();
        let (module, copied) = match measurement.gate.as_ref().filter(|_| !self.is_reading_due()) {
            Some(gate) => {
                before.extend(self.slots.values().map(|it| (it.updates, it.state.is_some())));
                let (module, copied) = self.update(module, &mut gradients, &lr, 1.0, gate);
                (module, Some(copied))
            }
            None => (module, None),
        };
        let verdict = match self.judge(measurement, loss_scale) {
            Ok(verdict) => verdict,
            Err(error) => return Err(Failed::new(error, module)),
        };
        let Verdict { loss, gradient_norm, gradient_factor, .. } = verdict;
        let report = |outcome, reading, warnings| StepReport {
            loss,
            loss_scale,
            outcome,
            reading,
            warnings,
        };

        let overflow = verdict.squares.iter().find(|(_, sum)| !sum.is_finite());
        self.scaler.update(overflow.is_some());
        if let Some((path, _)) = overflow {
            for (slot, (updates, had_state)) in self.slots.values_mut().zip(before) {
                (slot.updates, slot.state) = (updates, slot.state.take().filter(|_| had_state));
            }
            let (parameter, skips) = (path.clone(), self.skips_in_a_row.saturating_add(1));
            self.skips_in_a_row = skips;
            if self.config.max_skips.is_some_and(|most| skips > most) {
                return Err(Failed::new(Error::Diverged { parameter, skips }, module));
            }
            let warnings = self.watch_skip(path, &gradients, loss).into_iter().collect();
            return Ok((module, report(StepOutcome::Skipped { parameter }, None, warnings)));
        }

        let (reading, warnings) = match self.watch_update(&module, &gradients, &lr, &verdict) {
            Ok(found) => found,
            Err(error) => return Err(Failed::new(error, module)),
        };
        let (module, copied) = match copied {
            Some(copied) => (module, copied),
            None => self.update(module, &mut gradients, &lr, gradient_factor, &Gate::default()),
        };
        (self.updates, self.skips_in_a_row) = (self.updates.saturating_add(1), 0);
        Ok((module, report(StepOutcome::Applied { gradient_norm, copied }, reading, warnings)))
    }

    /// The second pass. Also returns how many parameters had to be copied.
    fn update<M: Module>(
        &mut self,
        module: M,
        gradients: &mut GradientSums,
        lr: &ModuleLearningRate,
        gradient_factor: f64,
        gate: &Gate,
    ) -> (M, usize) {
        let mut update = Update {
            gradient_factor,
            gate,
            shards: Buckets::new(&self.parallel, Collective::Gather),
            put_back: PutBack::default(),
            optimizer: self,
            sums: &mut gradients.sums,
            lr,
            copied: 0,
            vectors: Vec::new(),
        };
        let module = map_once(module, &mut update);
        let Update { copied, vectors, mut shards, mut put_back, .. } = update;
        shards.flush();
        let (owners, vectors): (Vec<_>, _) = vectors.into_iter().unzip();
        for ((id, path), (weight, state)) in owners.into_iter().zip(gate.steps(vectors)) {
            self.slots.get_mut(&path).expect("its state came from there").state = Some(state);
            put_back.weights.insert(id, weight);
        }
        put_back.weights.extend(shards.finish());
        (map_once(module, &mut put_back), copied)
    }
}

struct Update<'a> {
    optimizer: &'a mut Lowbit,
    sums: &'a mut GradientsParams,
    lr: &'a ModuleLearningRate,
    gradient_factor: f64,
    gate: &'a Gate,
    copied: usize,
    /// These wait until all are known, so that they can share launches. Each has its
    /// parameter's id and path.
    vectors: Vec<((ParamId, String), VectorUpdate)>,
    /// Updated shards, on their way to the other replicas.
    shards: Buckets,
    put_back: PutBack,
}

impl ParameterMapper for Update<'_> {
    fn map<const D: usize>(&mut self, path: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let slot = self.optimizer.slots.get_mut(path).filter(|slot| slot.layout.len > 0);
        let (Some(grad), Some(slot)) = (self.sums.remove::<D>(param.id), slot) else {
            return param;
        };
        let lr = self.lr.lr_from_param(param.id, Some(path));
        let step = slot.next_step(lr, self.gradient_factor);
        slot.updates = step.count;
        let id = param.id;
        replace_value(param, |weight| {
            if let Some(shard) = slot.shard {
                self.put_back.shapes.insert(id, slot.shape.clone());
                // The old weight goes now, so that the gathered one can take its room.
                let stand_in = Tensor::empty([1; D], (&weight.device(), weight.dtype()));
                let own = shard.cut(weight);
                let state =
                    slot.state.take().unwrap_or_else(|| ParameterState::new(slot.layout, &own));
                self.copied += usize::from(!state.is_unshared());
                let (own, state) = self.gate.step(own, shard.trim(grad), state, &step);
                slot.state = Some(state);
                self.put_back.weights.extend(self.shards.push(id, padded(own, shard.each)));
                return stand_in;
            }
            let fresh = || ParameterState::new(slot.layout, &weight);
            let state = slot.state.take().unwrap_or_else(fresh);
            self.copied += usize::from(!(weight.can_mut() && state.is_unshared()));
            slot.device = weight.device();
            let grad =
                if grad.device() == slot.device { grad } else { grad.to_device(&slot.device) };
            if D == 1 {
                // The weight must leave the module to be overwritten, so this stands in for it.
                let stand_in = grad.clone();
                self.put_back.shapes.insert(id, slot.shape.clone());
                let [weight, grad] = [weight, grad].map(|tensor| tensor.reshape([slot.layout.len]));
                self.vectors
                    .push(((id, path.to_owned()), VectorUpdate { weight, grad, state, step }));
                return stand_in;
            }
            let (weight, state) = self.gate.step(weight, grad, state, &step);
            slot.state = Some(state);
            weight
        })
    }
}

/// Gives parameters their weights in place of the stand-ins.
#[derive(Default)]
struct PutBack {
    shapes: HashMap<ParamId, Vec<usize>>,
    /// Flat, and maybe padded.
    weights: HashMap<ParamId, Tensor<1>>,
}

impl ParameterMapper for PutBack {
    fn map<const D: usize>(&mut self, _: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(shape) = self.shapes.get(&param.id) else {
            return param;
        };
        let (dims, len) =
            (std::array::from_fn::<_, D, _>(|axis| shape[axis]), shape.iter().product());
        let weight = self.weights.remove(&param.id).expect("its update has ended");
        let weight = if weight.dims() == [len] { weight } else { weight.narrow(0, 0, len) };
        replace_value(param, |_| weight.reshape(dims))
    }
}
