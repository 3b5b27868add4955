//! The two passes of a step: measure the gradients, then update or skip.

use std::collections::{HashMap, HashSet};

use burn::module::{Module, Param, ParamId};
use burn::optim::GradientsParams;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::Tensor;
use lowbit_kernels::{
    Collective, ParameterState, SquareSums, VectorUpdate, WeightFormat, optimizer_step,
    optimizer_steps,
};

use super::{GradientSums, Lowbit, Replaced};
use crate::error::{Error, Failed, require};
use crate::parallel::{Buckets, padded};
use crate::parameters::{
    ParameterMapper, ParameterVisitor, map_parameters, replace_value, visit_parameters,
};
use crate::{Reading, Warning};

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

/// What the first pass found, of a step that counts.
pub(super) struct Verdict {
    pub loss: f64,
    /// Each gradient's sum of squares, with its parameter's path.
    pub squares: Vec<(String, f64)>,
    /// Undoes the loss scale, and clips.
    pub gradient_factor: f64,
}

impl Lowbit {
    /// Updates `module` in place, unless a gradient is not finite, and moves the loss scale.
    ///
    /// `lr` is a number, or what one of Burn's schedulers returns. A parameter with no gradient is
    /// left alone, and does not decay.
    ///
    /// # Errors
    /// If the module or the gradients are not this optimizer's, or training has diverged. No weight
    /// or moment has changed then, and the module comes back with the error.
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        module: M,
        mut gradients: GradientSums,
    ) -> Result<(M, StepReport), Failed<M>> {
        let (lr, loss_scale) = (lr.into(), gradients.loss_scale);
        gradients.finish(&module);
        let (loss, squares) = match self.measure(&lr, &module, &gradients) {
            Ok((loss, squares)) => self.over_all_ranks(loss, squares),
            Err(error) => return Err(Failed::new(error, module)),
        };
        let report = |outcome, reading, warnings| StepReport {
            loss,
            loss_scale,
            outcome,
            reading,
            warnings,
        };

        let overflow = squares.iter().find(|(_, sum)| !sum.is_finite());
        self.scaler.update(overflow.is_some());
        if let Some((path, _)) = overflow {
            let (parameter, skips) = (path.clone(), self.skips_in_a_row.saturating_add(1));
            self.skips_in_a_row = skips;
            if self.config.max_skips.is_some_and(|most| skips > most) {
                return Err(Failed::new(Error::Diverged { parameter, skips }, module));
            }
            let warnings = self.watch_skip(path, &gradients, loss).into_iter().collect();
            return Ok((module, report(StepOutcome::Skipped { parameter }, None, warnings)));
        }

        let gradient_norm = squares.iter().map(|(_, sum)| sum).sum::<f64>().sqrt() / loss_scale;
        let excess = |bound: f64| ((gradient_norm + 1e-6) / bound).max(1.0);
        let gradient_factor = 1.0 / (loss_scale * self.config.clip_norm.map_or(1.0, excess));
        let verdict = Verdict { loss, squares, gradient_factor };
        let (reading, warnings) = match self.watch_update(&module, &gradients, &lr, &verdict) {
            Ok(found) => found,
            Err(error) => return Err(Failed::new(error, module)),
        };
        let mut update = Update {
            gradient_factor,
            shards: Buckets::new(&self.parallel, Collective::Gather),
            put_back: PutBack::default(),
            optimizer: self,
            sums: &mut gradients.sums,
            lr,
            done: Replaced::default(),
            copied: 0,
            vectors: Vec::new(),
        };
        let module = map_parameters(module, &mut update);
        let Update { copied, vectors, mut shards, mut put_back, .. } = update;
        shards.flush();
        put_back.weights.extend(self.update_vectors(vectors));
        put_back.weights.extend(shards.finish());
        let module = map_parameters(module, &mut put_back);
        (self.updates, self.skips_in_a_row) = (self.updates.saturating_add(1), 0);
        Ok((module, report(StepOutcome::Applied { gradient_norm, copied }, reading, warnings)))
    }

    /// The mean loss and the sums of squares of all processes. Each gets the same bits, and so comes
    /// to the same verdict.
    fn over_all_ranks(&self, loss: f64, squares: Vec<(String, f64)>) -> (f64, Vec<(String, f64)>) {
        let ranks = self.parallel.replicas.size() * self.parallel.parts.size();
        let shares = squares.iter().map(|(path, sum)| sum / self.copies(path).gradient as f64);
        let sums = self.parallel.sum_numbers(&Vec::from_iter(shares.chain([loss / ranks as f64])));
        (sums[squares.len()], squares.into_iter().map(|(path, _)| path).zip(sums).collect())
    }

    /// Runs the updates that were put off, and returns their weights.
    fn update_vectors(&mut self, vectors: Vec<PutOff>) -> HashMap<ParamId, Tensor<1>> {
        let (owners, updates): (Vec<_>, _) = vectors.into_iter().unzip();
        let mut weights = HashMap::new();
        for ((id, path), (weight, state)) in owners.into_iter().zip(optimizer_steps(updates)) {
            self.slots.get_mut(&path).expect("its state came from there").state = Some(state);
            weights.insert(id, weight);
        }
        weights
    }

    /// Checks all that could stop the update halfway. Returns the mean loss, and the sum of
    /// squares of each gradient with its parameter's path.
    fn measure(
        &self,
        lr: &ModuleLearningRate,
        module: &impl Module,
        GradientSums { sums, losses, micro_batches, .. }: &GradientSums,
    ) -> Result<(f64, Vec<(String, f64)>), Error> {
        if ![0, *micro_batches].contains(&losses.len()) {
            let had = losses.len();
            let problem = format!("a step of {micro_batches} micro batches was given {had}");
            return Err(Error::Misuse(problem));
        }
        let mut measure = Measure {
            optimizer: self,
            lr,
            sums,
            seen: HashSet::new(),
            paths: Vec::new(),
            squares: SquareSums::default(),
        };
        visit_parameters(module, &mut measure);
        if measure.seen.len() < sums.len() {
            return Err(Error::Misuse("some gradients are for another module's parameters".into()));
        }
        let paths = measure.paths.into_iter().collect::<Result<Vec<_>, _>>()?;
        let squares = measure.squares.finish().ok_or(Error::NoGradients)?;
        let device = squares.device();
        let gathered =
            [&squares].into_iter().chain(losses).map(|value| value.clone().to_device(&device));
        let values: Vec<f64> = Tensor::cat(gathered.collect(), 0)
            .try_into_vec_as()
            .map_err(|error| Error::Device(error.to_string()))?;
        let losses = &values[paths.len()..];
        let loss = losses.iter().sum::<f64>() / losses.len() as f64;
        Ok((loss, paths.into_iter().zip(values).collect()))
    }
}

struct Measure<'a> {
    optimizer: &'a Lowbit,
    lr: &'a ModuleLearningRate,
    sums: &'a GradientsParams,
    seen: HashSet<ParamId>,
    paths: Vec<Result<String, Error>>,
    squares: SquareSums,
}

impl Measure<'_> {
    fn check<const D: usize>(
        &self,
        path: &str,
        param: &Param<Tensor<D>>,
        grad: &Tensor<D>,
    ) -> Result<(), Error> {
        let lr = self.lr.lr_from_param(param.id, Some(path));
        require("lr", lr, lr >= 0.0, "at least 0")?;
        let refuse = |problem: String| Err(Error::parameter(path, problem));
        let Some(slot) = self.optimizer.slots.get(path) else {
            return refuse("was not in the module that this optimizer was made for".into());
        };
        let describe = |dtype, shape: &[usize]| format!("{dtype:?} {shape:?}");
        if (param.dtype(), &param.dims()[..]) != (slot.layout.dtype, &slot.shape) {
            let (now, then) =
                (describe(param.dtype(), &param.dims()), describe(slot.layout.dtype, &slot.shape));
            return refuse(format!("is {now}, and `init` left it {then}"));
        }
        let fits = match slot.shard {
            Some(shard) => grad.shape().num_elements() == shard.each,
            None => grad.shape() == param.shape(),
        };
        if !fits || !WeightFormat::Master.suits(grad.dtype()) {
            return refuse(format!("has a gradient of {}", describe(grad.dtype(), &grad.dims())));
        }
        Ok(())
    }
}

impl ParameterVisitor for Measure<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        if let Some(grad) = self.sums.get::<D>(param.id)
            && self.seen.insert(param.id)
            && param.shape().num_elements() > 0
        {
            let checked = self.check(path, param, &grad);
            self.paths.push(checked.map(|()| path.to_owned()));
            self.squares.push(grad);
        }
    }
}

/// A vector's update, with its parameter's id and path.
type PutOff = ((ParamId, String), VectorUpdate);

struct Update<'a> {
    optimizer: &'a mut Lowbit,
    sums: &'a mut GradientsParams,
    lr: ModuleLearningRate,
    gradient_factor: f64,
    done: Replaced,
    copied: usize,
    /// These wait until all are known, so that they can share launches.
    vectors: Vec<PutOff>,
    /// Updated shards, on their way to the other replicas.
    shards: Buckets,
    put_back: PutBack,
}

impl ParameterMapper for Update<'_> {
    fn map<const D: usize>(&mut self, path: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.done.once(param, |param| {
            let Lowbit { config, rule, slots, .. } = self.optimizer;
            let slot = slots.get_mut(path).filter(|slot| slot.layout.len > 0);
            let (Some(grad), Some(slot)) = (self.sums.remove::<D>(param.id), slot) else {
                return param;
            };
            let lr = self.lr.lr_from_param(param.id, Some(path));
            let step = slot.next_step(config, *rule, lr, self.gradient_factor);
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
                    let (own, state) = optimizer_step(own, shard.trim(grad), state, &step);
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
                    let [weight, grad] =
                        [weight, grad].map(|tensor| tensor.reshape([slot.layout.len]));
                    self.vectors
                        .push(((id, path.to_owned()), VectorUpdate { weight, grad, state, step }));
                    return stand_in;
                }
                let (weight, state) = optimizer_step(weight, grad, state, &step);
                slot.state = Some(state);
                weight
            })
        })
    }
}

/// Gives parameters their weights in place of the stand-ins.
#[derive(Default)]
struct PutBack {
    shapes: HashMap<ParamId, Vec<usize>>,
    /// Flat, and maybe padded.
    weights: HashMap<ParamId, Tensor<1>>,
    done: Replaced,
}

impl ParameterMapper for PutBack {
    fn map<const D: usize>(&mut self, _: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(shape) = self.shapes.get(&param.id) else {
            return param;
        };
        let (dims, len) =
            (std::array::from_fn::<_, D, _>(|axis| shape[axis]), shape.iter().product());
        self.done.once(param, |param| {
            let weight = self.weights.remove(&param.id).expect("its update has ended");
            let weight = if weight.dims() == [len] { weight } else { weight.narrow(0, 0, len) };
            replace_value(param, |_| weight.reshape(dims))
        })
    }
}
