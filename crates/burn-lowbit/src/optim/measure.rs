//! A step's first pass, which checks the gradients and takes their norm.

use std::collections::HashSet;

use burn::module::{Module, Param, ParamId};
use burn::optim::GradientsParams;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::{Device, Tensor};
use lowbit_kernels::{Gate, SquareSums, moved};
use lowbit_spec::{Bounds, WeightFormat};

use super::{GradientSums, Lowbit};
use crate::Error;
use crate::parameters::{ParameterVisitor, Paths, visit_parameters};

/// The pass over the parts of a module so far, queued and not yet waited for.
pub(super) struct Measurement {
    pub loss_scale: f64,
    /// Clipping takes the norm to be at least this.
    least_norm: f64,
    pub paths: Vec<String>,
    /// A sum of squares for each path.
    squares: Option<Tensor<1>>,
    pub losses: Vec<Tensor<1>>,
    /// Set if one device has the last part, and all that the verdict depends on.
    pub gate: Option<Gate>,
}

impl Measurement {
    pub fn new(loss_scale: f64, least_norm: f64) -> Self {
        let (paths, losses) = Default::default();
        Self { loss_scale, least_norm, paths, squares: None, losses, gate: None }
    }
}

/// What the pass found.
pub(super) struct Verdict {
    pub loss: f64,
    /// Each gradient's sum of squares, with its parameter's path.
    pub squares: Vec<(String, f64)>,
    pub gradient_norm: f64,
    /// Undoes the loss scale, and clips.
    pub gradient_factor: f64,
}

impl Verdict {
    /// The place in `squares` of the first that is not finite.
    pub fn overflow(&self) -> Option<usize> {
        self.squares.iter().position(|(_, sum)| !sum.is_finite())
    }
}

impl Lowbit {
    fn ranks(&self) -> usize {
        self.ranks_in_stage() * self.parallel.pipeline.ranks.size()
    }

    fn ranks_in_stage(&self) -> usize {
        self.parallel.replicas.size() * self.parallel.tensor_group.size()
    }

    /// Adds `module` to the `measurement`, and checks all that could stop its update halfway.
    pub(super) fn measure(
        &self,
        measurement: &mut Measurement,
        lr: &ModuleLearningRate,
        known: &Paths,
        module: &impl Module,
        GradientSums { sums, losses, micro_batches, loss_scale, .. }: &GradientSums,
    ) -> Result<(), Error> {
        if ![0, *micro_batches].contains(&losses.len()) {
            let had = losses.len();
            let problem = format!("a step of {micro_batches} micro batches was given {had}");
            return Err(Error::Misuse(problem));
        }
        self.parallel.offload.check()?;
        let mut measure = Measure {
            optimizer: self,
            lr,
            known,
            sums,
            seen: HashSet::new(),
            paths: Vec::new(),
            squares: SquareSums::default(),
            devices: Vec::new(),
        };
        visit_parameters(module, &mut measure);
        if measure.seen.len() < sums.len() {
            return Err(Error::Misuse("some gradients are for another module's parameters".into()));
        }
        let paths = measure.paths.into_iter().collect::<Result<Vec<_>, _>>()?;
        let Some(own) = measure.squares.finish() else { return Ok(()) };
        let squares = match measurement.squares.take() {
            Some(earlier) => {
                let own = own.to_device(&earlier.device());
                Tensor::cat(vec![earlier, own], 0)
            }
            None => own,
        };
        let device = squares.device();
        let is_all_here = self.ranks() == 1 && measure.devices.iter().all(|it| *it == device);
        let gate =
            || Gate::new(&squares, *loss_scale, self.config.clip_norm, measurement.least_norm);
        measurement.gate = is_all_here.then(gate).flatten();
        measurement.paths.extend(paths);
        (measurement.squares, measurement.losses) = (Some(squares), losses.clone());
        if measurement.gate.is_some() {
            // Or Fusion may still hold work, and would search it anew with each step's updates.
            device.flush().map_err(Error::device)?;
        }
        Ok(())
    }

    /// Waits for the device and for the other processes. Each gets the same bits.
    pub(super) fn judge(&self, measurement: &Measurement) -> Result<Verdict, Error> {
        let &Measurement { loss_scale, least_norm, ref paths, ref gate, .. } = measurement;
        let squares = measurement.squares.as_ref().ok_or(Error::NoGradients)?;
        let (device, factor) = (squares.device(), gate.as_ref().and_then(Gate::factor));
        let values = [squares].into_iter().chain(factor).chain(&measurement.losses);
        let values = Tensor::cat(values.map(|value| moved(value.clone(), &device)).collect(), 0);
        let values: Vec<f64> = values.try_into_vec_as().map_err(Error::device)?;
        let (own, rest) = values.split_at(paths.len());
        let (gate_factor, losses) = rest.split_at(usize::from(gate.is_some()));
        let loss = match self.parallel.pipeline.is_last() {
            true => losses.iter().sum::<f64>() / losses.len() as f64 / self.ranks_in_stage() as f64,
            false => 0.0,
        };

        let shares =
            paths.iter().zip(own).map(|(path, sum)| sum / self.copies(path).gradient as f64);
        let mut sums = self.parallel.sum_numbers(&Vec::from_iter(shares.chain([loss])));
        let loss = sums.pop().expect("it was sent last");
        let gradient_norm = sums.iter().sum::<f64>().sqrt() / loss_scale;
        let excess = |bound: f64| ((gradient_norm.max(least_norm) + 1e-6) / bound).max(1.0);
        let factor = 1.0 / (loss_scale * self.config.clip_norm.map_or(1.0, excess));
        // The gate's own bits, so that a step is the same whether it goes through the gate or not.
        let gradient_factor = gate_factor.first().copied().unwrap_or(factor);
        Ok(Verdict {
            loss,
            squares: paths.iter().cloned().zip(sums).collect(),
            gradient_norm,
            gradient_factor,
        })
    }
}

struct Measure<'a> {
    optimizer: &'a Lowbit,
    lr: &'a ModuleLearningRate,
    known: &'a Paths,
    sums: &'a GradientsParams,
    seen: HashSet<ParamId>,
    paths: Vec<Result<String, Error>>,
    squares: SquareSums,
    /// Those of the weights.
    devices: Vec<Device>,
}

impl Measure<'_> {
    fn check<const D: usize>(
        &self,
        path: &str,
        param: &Param<Tensor<D>>,
        grad: &Tensor<D>,
    ) -> Result<(), Error> {
        let lr = self.lr.lr_from_param(param.id, Some(path));
        Bounds::NonNegative.check("lr", lr)?;
        let refuse = |problem: String| Err(Error::parameter(path, problem));
        let Some(slot) = self.optimizer.slots.get(path) else {
            return refuse("was not in the module that this optimizer was made for".into());
        };
        let describe = |dtype, shape: &[usize]| format!("{dtype:?} {shape:?}");
        let parallel = &self.optimizer.parallel;
        if parallel.depot.is_absent(param.id) {
            return Ok(());
        }
        let (dims, shape) = (parallel.shape_of(param), slot.shape_in_module());
        if (param.dtype(), &dims) != (slot.layout.dtype, &shape) {
            let (now, then) = (describe(param.dtype(), &dims), describe(slot.layout.dtype, &shape));
            return refuse(format!("is {now}, and `init` left it {then}"));
        }
        let fits = match slot.shard {
            Some(shard) => grad.shape().num_elements() == shard.each,
            None => slot.shape == grad.dims(),
        };
        if !fits && slot.needs_whole_matrix && slot.id != param.id {
            return refuse("has another id than at `init`; load its weights before that".into());
        }
        if !fits || !WeightFormat::Master.suits(grad.dtype()) {
            return refuse(format!("has a gradient of {}", describe(grad.dtype(), &grad.dims())));
        }
        Ok(())
    }
}

impl ParameterVisitor for Measure<'_> {
    fn visit<const D: usize>(&mut self, _: &str, param: &Param<Tensor<D>>) {
        if let Some(grad) = self.sums.get::<D>(param.id)
            && let Some(path) = self.known.get(param.id)
            && self.seen.insert(param.id)
            && param.shape().num_elements() > 0
        {
            let checked = self.check(path, param, &grad);
            self.paths.push(checked.map(|()| path.to_owned()));
            self.squares.push(grad);
            self.devices.push(param.lazy_device().inner());
            self.devices.dedup();
        }
    }
}
