//! A training step that updates the weights during its backward pass.

use std::cell::RefCell;

use burn::module::Param;
use burn::tensor::Tensor;
use burn_lowbit::StepReport;
use burn_lowbit::optim::{GradientSums, GradientVisitor};
use burn_lowbit::pass::Schedule;
use lowbit_kernels::among_workers;
use neox_config::Update;
use neox_metrics::Phase;
use neox_model::TokenBatch;

use crate::figures::Figures;
use crate::{Error, Trainer};

impl Trainer {
    /// Takes step number `step`, and updates the weights when the run says: as
    /// [`gradients`](Self::gradients) and [`update`](Self::update) do, or in the backward pass. `enter`
    /// is told of each phase as it begins.
    pub fn step(
        self,
        step: u64,
        lr: f64,
        micro_batches: &[TokenBatch],
        mut enter: impl FnMut(Phase) + Send,
    ) -> Result<(Self, StepReport), Error> {
        if self.update == Update::InBackward {
            return self.step_in_backward(step, lr, micro_batches, None, enter).0;
        }
        let (gradients, _) = self.pass(step, micro_batches, &mut enter);
        enter(Phase::Optimizer);
        self.update(lr, gradients)
    }

    /// Also returns the rewards of any pairs.
    pub(crate) fn step_in_backward(
        mut self,
        step: u64,
        lr: f64,
        micro_batches: &[TokenBatch],
        figures: Option<&mut Figures>,
        enter: impl FnMut(Phase) + Send,
    ) -> (Result<(Self, StepReport), Error>, Vec<Tensor<1>>) {
        among_workers(&self.device.clone(), || {
            let phases = RefCell::new((None, enter));
            let announce = |phase| {
                let (last, enter) = &mut *phases.borrow_mut();
                if last.replace(phase) != Some(phase) {
                    enter(phase);
                }
            };
            let schedule = Schedule { micro_batches: micro_batches.len(), ..self.schedule };
            let executor =
                self.executor().announcing(|it| announce(neox_plan::phase_of(it, schedule)));
            let (sums, keyed) = (self.empty_sums(micro_batches), self.keyed(step, micro_batches));
            let watcher = BeforeUpdate { announce: &announce, figures };
            let mut sink =
                self.optimizer.step_in_backward(lr, &self.model, sums).with_visitor(watcher);
            let (model, rewards) = self.model.run_updating_pass(
                executor,
                schedule.tasks_by_stage(),
                &keyed,
                &mut sink,
            );
            announce(Phase::Optimizer);
            let finished = sink.finish(model).map_err(|failed| failed.error.into());
            (finished.map(|(model, report)| (Self { model, ..self }, report)), rewards)
        })
    }
}

struct BeforeUpdate<'a> {
    announce: &'a dyn Fn(Phase),
    figures: Option<&'a mut Figures>,
}

impl GradientVisitor for BeforeUpdate<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>, sums: &GradientSums) {
        (self.announce)(Phase::Optimizer);
        if let Some(figures) = &mut self.figures {
            GradientVisitor::visit(*figures, path, param, sums);
        }
    }
}
