//! Monitoring's part in a step. It only reads, and holds no tensor once it is done.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use burn::module::{Module, Param, ParamId};
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::{DType, Tensor};
use lowbit_kernels::{Coded, LinearProduct, Operand, Sample, Sampler, Step, moved};

use super::GradientSums;
use super::codes::{CodesById, take_codes};
use super::lowbit::Lowbit;
use super::measure::Verdict;
use super::slot::Slot;
use crate::Error;
use crate::monitor::{MonitorConfig, Observed, Reading, Scaling, Warning};
use crate::parameters::{ParameterVisitor, Paths, int8_ids, visit_parameters};

/// What a reading has found of a parameter, but for its INT8 products, which go by its id.
pub(super) type Sampled = (ParamId, Observed);

impl Lowbit {
    /// Whether the monitor will read the next update.
    pub(super) fn is_reading_due(&self) -> bool {
        self.config.monitor.is_some_and(|config| config.is_due(self.updates.saturating_add(1)))
    }

    /// Has the INT8 layers measure the passes that follow, if the next update is to be read.
    pub(super) fn ready_gauge(&self) {
        let is_due = self.is_reading_due();
        self.config.watched_int8.iter().for_each(|int8| int8.gauge.switch(is_due));
    }

    /// Takes note of an update, and makes a reading of what was `sampled` if that is due.
    pub(super) fn watch_update(
        &mut self,
        (sampled, sampling): (Vec<Sampled>, Duration),
        paths: &Paths,
        lr: &ModuleLearningRate,
        loss: f64,
        loss_scale: f64,
    ) -> Result<(Option<Reading>, Vec<Warning>), Error> {
        let Some(config) = self.config.monitor else {
            return Ok((None, Vec::new()));
        };
        let (update, mut found) = (self.updates.saturating_add(1), (None, Vec::new()));
        if config.is_due(update) {
            let started = Instant::now();
            let mut observed = self.of_all_stages(self.with_int8_errors(sampled)?);
            observed.sort_by_key(|it| paths.place(&it.path));
            observed.dedup_by(|a, b| a.path == b.path);
            let tensors = Observed::readings(&observed, loss);
            let scaling = self.scaling(loss_scale);
            let warnings = self.monitor.review(&config, (&observed, &tensors), scaling, lr.base());
            let (skipped, elapsed) = (self.monitor.take_skipped(), sampling + started.elapsed());
            found = (Some(Reading { update, skipped, tensors, elapsed }), warnings);
        }
        self.monitor.note_update(lr.base());
        Ok(found)
    }

    /// Takes note of a step that is skipped for the gradient at `path`.
    pub(super) fn watch_skip(
        &mut self,
        path: &str,
        loss_scale: f64,
        forward_was_sound: bool,
    ) -> Option<Warning> {
        let config = self.config.monitor?;
        let scale_may_be_cause = forward_was_sound && self.slots[path].layout.dtype == DType::F16;
        let scaling = scale_may_be_cause.then(|| self.scaling(loss_scale));
        self.monitor.note_skip(&config, path, scaling, self.updates)
    }

    fn scaling(&self, scale: f64) -> Scaling {
        Scaling { config: self.scaler.config(), scale }
    }

    fn with_int8_errors(&self, sampled: Vec<Sampled>) -> Result<Vec<Observed>, Error> {
        let errors = self.config.watched_int8.as_ref().map(|int8| int8.gauge.read()).transpose()?;
        let products =
            [LinearProduct::Output, LinearProduct::InputGradient, LinearProduct::WeightGradient];
        let complete = |(id, observed): Sampled| {
            let int8_errors = products.map(|it| errors.as_ref()?.get(&(id, it)).copied());
            Observed { int8_errors, ..observed }
        };
        Ok(sampled.into_iter().map(complete).collect())
    }

    fn of_all_stages(&self, own: Vec<Observed>) -> Vec<Observed> {
        if self.parallel.pipeline.ranks.size() == 1 {
            return own;
        }
        let figures = |it: Observed| (it.path, it.rms, it.range, it.rounding, it.int8_errors);
        let all = self.parallel.pipeline.gather(&Vec::from_iter(own.into_iter().map(figures)));
        let observed =
            all.into_iter().flatten().map(|(path, rms, range, rounding, int8_errors)| {
                let Slot { layout, is_table, .. } = self.slots[&path];
                Observed { path, layout, is_table, rms, range, rounding, int8_errors }
            });
        observed.collect()
    }

    /// If a reading is due, tries the update that `module` is about to get on a sample of each parameter.
    pub(super) fn sample(
        &self,
        module: &impl Module,
        paths: &Paths,
        gradients: &GradientSums,
        lr: &ModuleLearningRate,
        verdict: &Verdict,
    ) -> Result<Vec<Sampled>, Error> {
        let Some(config) = self.config.monitor.filter(|_| self.is_reading_due()) else {
            return Ok(Vec::new());
        };
        let mut take = Take {
            optimizer: self,
            paths,
            config,
            gradients,
            lr,
            gradient_factor: verdict.gradient_factor,
            squares: verdict.squares.iter().map(|(path, sum)| (path.as_str(), *sum)).collect(),
            codes: take_codes(module.clone(), |id| self.has_codes_to_update(id, gradients)).1,
            sampler: Sampler::default(),
            samples: Vec::new(),
            taken: Vec::new(),
        };
        visit_parameters(module, &mut take);
        take.samples.push(take.sampler.read());
        let samples = take.samples.into_iter().collect::<Result<Vec<_>, _>>();
        let samples = samples.map_err(Error::Device)?.into_iter().flatten();
        let observed =
            take.taken.into_iter().zip(samples).map(|((path, id, squares, step), sample)| {
                let Slot { layout, is_table, .. } = self.slots[&path];
                let (range, rounding) = (sample.fp16_range(), sample.rounding(&step));
                let rms = (squares / self.slots[&path].whole_len() as f64).sqrt();
                (
                    id,
                    Observed {
                        path,
                        layout,
                        is_table,
                        rms,
                        range,
                        rounding,
                        int8_errors: [None; 3],
                    },
                )
            });
        Ok(observed.collect())
    }
}

struct Take<'a> {
    optimizer: &'a Lowbit,
    paths: &'a Paths,
    config: MonitorConfig,
    gradients: &'a GradientSums,
    lr: &'a ModuleLearningRate,
    gradient_factor: f64,
    /// The gradient's sum of squares, for each parameter that the step updates.
    squares: HashMap<&'a str, f64>,
    codes: CodesById,
    sampler: Sampler,
    samples: Vec<Result<Vec<Sample>, String>>,
    taken: Vec<(String, ParamId, f64, Step)>,
}

impl ParameterVisitor for Take<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        let (Lowbit { slots, parallel, .. }, id) = (self.optimizer, param.id);
        let path = self.paths.get(id).unwrap_or(path);
        if let Some(squares) = self.squares.remove(path)
            && let Some(grad) = self.gradients.sums.get::<D>(param.id)
            && let Some(state) = slots[path].state.clone()
            && !parallel.depot.is_absent(id)
        {
            let (slot, lr) = (&slots[path], self.lr.lr_from_param(param.id, Some(path)));
            // The rows of a large table differ most, so it takes more of them to speak for it.
            let (least, key) = (self.config.sample_len, slot.key.child(slot.updates));
            let len = (slot.layout.len / 1024).clamp(least, least.saturating_mul(16));
            let step = slot.next_step(lr, self.gradient_factor);
            let (grad, state) =
                (slot.ready_gradient(grad, parallel), slot.ready_state(state, parallel));
            let site = slot.site(parallel);
            let weight = match parallel.depot.get(id) {
                Some(deposit) => slot.ready_weight(deposit, parallel),
                None => moved(slot.own_shard().iter().fold(param.val(), |x, it| it.view(x)), &site),
            };
            if slot.layout.is_by_rows() {
                let [values, grad] =
                    [weight, grad].map(|it| Tensor::from_dispatch(it.into_dispatch()));
                let parked = || {
                    let [words, scales] = int8_ids(id).map(|id| parallel.depot.get(id));
                    Some(slot.ready_codes([words?, scales?], parallel))
                };
                let weight = match self.codes.remove(&id).or_else(parked) {
                    Some(codes) => Operand::coded(Coded::Int8(codes.moved_to(&site)), values),
                    None => values.into(),
                };
                self.sampler.push_matrix(&weight, grad, &state, &step, len, key);
            } else {
                self.sampler.push(weight, grad, &state, len, key);
            }
            // Until it is read, a sampler holds its tensors, and these may have been fetched for it.
            if parallel.parks_weights() || parallel.offload.updates_on_host() {
                self.samples.push(std::mem::take(&mut self.sampler).read());
            }
            self.taken.push((path.to_owned(), param.id, squares, step));
        }
    }
}
