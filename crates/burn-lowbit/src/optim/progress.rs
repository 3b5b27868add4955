//! A step under way. It takes the parameters all at once, or a stage at a time.

use std::time::{Duration, Instant};

use burn::module::Module;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use lowbit_kernels::Gate;

use super::measure::{Measurement, Verdict};
use super::watch::Sampled;
use super::{GradientSums, Lowbit, StepOutcome, StepReport};
use crate::error::{Error, Failed};
use crate::parameters::Paths;

impl Lowbit {
    /// Updates `module` in place, unless a gradient is not finite, and moves the loss scale.
    ///
    /// `lr` is a number, or what one of Burn's schedulers returns. A parameter with no gradient is
    /// left alone, and does not decay.
    ///
    /// # Errors
    /// If the module or the gradients are not this optimizer's, or training has diverged. No weight
    /// or moment has changed then, and the module comes back with the error. Also if the device fails,
    /// or a file to offload to.
    pub fn step<M: Module>(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        module: M,
        mut gradients: GradientSums,
    ) -> Result<(M, StepReport), Failed<M>> {
        gradients.finish(&module);
        let mut progress = Progress::new(lr.into(), &module, gradients.loss_scale, 0.0);
        let module = progress.advance(self, module, gradients)?;
        self.last_norm = None;
        match progress.finish(self) {
            Ok(report) => Ok((module, report)),
            Err(error) => Err(Failed::new(error, module)),
        }
    }
}

pub(super) struct Progress {
    lr: ModuleLearningRate,
    pub paths: Paths,
    measurement: Measurement,
    /// That of the measurement as it stands, once the host has had to wait for it.
    verdict: Option<Verdict>,
    /// For each parameter of the measurement.
    before: Vec<Before>,
    sampled: Vec<Sampled>,
    sampling: Duration,
    copied: usize,
}

/// What a shut gate cannot hold back, since the host does it.
struct Before {
    updates: u64,
    had_state: bool,
    /// How many parameters the parts before its own have.
    earlier: usize,
}

impl Progress {
    /// A step of all of `module`, which clips as if its norm were at least `least_norm`.
    pub fn new(
        lr: ModuleLearningRate,
        module: &impl Module,
        loss_scale: f64,
        least_norm: f64,
    ) -> Self {
        Self {
            lr,
            paths: Paths::of(module),
            measurement: Measurement::new(loss_scale, least_norm),
            verdict: None,
            before: Vec::new(),
            sampled: Vec::new(),
            sampling: Duration::ZERO,
            copied: 0,
        }
    }

    /// Updates `part` by its complete `gradients`, unless one of those or of an earlier part's is
    /// not finite.
    pub fn advance<M: Module>(
        &mut self,
        optimizer: &mut Lowbit,
        part: M,
        mut gradients: GradientSums,
    ) -> Result<M, Failed<M>> {
        let (factor, gate) = match self.admit(optimizer, &part, &gradients) {
            Ok(Some(admitted)) => admitted,
            Ok(None) => return Ok(part),
            Err(error) => return Err(Failed::new(error, part)),
        };
        let (part, copied) =
            optimizer.update(part, &self.paths, &mut gradients, &self.lr, factor, &gate);
        self.copied += copied;
        Ok(part)
    }

    /// The factor for the gradients and the gate that they go through, if they are to be applied.
    fn admit(
        &mut self,
        optimizer: &Lowbit,
        part: &impl Module,
        gradients: &GradientSums,
    ) -> Result<Option<(f64, Gate)>, Error> {
        let earlier = self.before.len();
        optimizer.measure(&mut self.measurement, &self.lr, &self.paths, part, gradients)?;
        let slots = self.measurement.paths[earlier..].iter().map(|path| &optimizer.slots[path]);
        self.before.extend(slots.map(|slot| Before {
            updates: slot.updates,
            had_state: slot.state.is_some(),
            earlier,
        }));
        if self.before.len() == earlier {
            return Ok(None);
        }
        self.verdict = None;
        // Behind a gate, the updates need not wait for the verdict. A reading must come before them.
        if let Some(gate) = self.measurement.gate.as_ref().filter(|_| !optimizer.is_reading_due()) {
            return Ok(Some((1.0, gate.clone())));
        }
        let verdict = &*self.verdict.insert(optimizer.judge(&self.measurement)?);
        if verdict.overflow().is_some() {
            return Ok(None);
        }
        let started = Instant::now();
        self.sampled.extend(optimizer.sample(part, &self.paths, gradients, &self.lr, verdict)?);
        self.sampling += started.elapsed();
        Ok(Some((verdict.gradient_factor, Gate::default())))
    }

    /// Waits for the verdict on all parts, counts the step, and moves the loss scale.
    pub fn finish(mut self, optimizer: &mut Lowbit) -> Result<StepReport, Error> {
        let verdict = self.verdict.take().map_or_else(|| optimizer.judge(&self.measurement), Ok)?;
        optimizer.parallel.offload.check()?;
        let (loss, loss_scale) = (verdict.loss, self.measurement.loss_scale);
        let report = |outcome, updated_before_skip, reading, warnings| StepReport {
            loss,
            loss_scale,
            outcome,
            updated_before_skip,
            reading,
            warnings,
        };
        optimizer.scaler.update(verdict.overflow().is_some());
        if let Some(index) = verdict.overflow() {
            let (updated, paths) = (self.before[index].earlier, &self.measurement.paths);
            for (path, before) in paths.iter().zip(&self.before).skip(updated) {
                let slot = optimizer.slots.get_mut(path).expect("it was measured");
                slot.updates = before.updates;
                slot.state = slot.state.take().filter(|_| before.had_state);
            }
            let (parameter, skips) =
                (paths[index].clone(), optimizer.skips_in_a_row.saturating_add(1));
            optimizer.skips_in_a_row = skips;
            if optimizer.config.max_skips.is_some_and(|most| skips > most) {
                return Err(Error::Diverged { parameter, skips });
            }
            let has_no_loss =
                self.measurement.losses.is_empty() && optimizer.parallel.pipeline.is_last();
            let forward_was_sound = loss.is_finite() || has_no_loss;
            let warning = optimizer.watch_skip(&parameter, loss_scale, forward_was_sound);
            let outcome = StepOutcome::Skipped { parameter };
            return Ok(report(outcome, updated, None, warning.into_iter().collect()));
        }

        let (reading, warnings) = optimizer.watch_update(
            (self.sampled, self.sampling),
            &self.paths,
            &self.lr,
            loss,
            loss_scale,
        )?;
        (optimizer.updates, optimizer.skips_in_a_row) = (optimizer.updates.saturating_add(1), 0);
        let outcome =
            StepOutcome::Applied { gradient_norm: verdict.gradient_norm, copied: self.copied };
        Ok(report(outcome, 0, reading, warnings))
    }
}
