//! A step that updates each stage as soon as its gradients are complete, and frees them.

use std::collections::{HashMap, HashSet};
use std::fmt;

use burn::module::{Module, ParamId};
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::{Gradients, Tensor};

use super::progress::Progress;
use super::ties::Ties;
use super::{GradientSums, GradientVisitor, Lowbit, StepOutcome, StepReport};
use crate::error::{Error, Failed};
use crate::pass::{Sink, Task};

/// The [`Sink`] of a step in the backward pass; made by [`Lowbit::step_in_backward`]. With
/// [`tasks_by_stage`](crate::pass::Schedule::tasks_by_stage), it holds the gradients of one stage at a
/// time. The [`pass`](crate::pass) module has an example.
///
/// It differs from [`Lowbit::step`] in what it cannot know in time:
///
/// - A stage is clipped by the larger of the last whole step's norm and this step's so far.
/// - An overflow stops the updates at its stage. The stages after it in the model
///   [stay updated](StepReport::updated_before_skip), and their parameters' own counts of updates
///   run ahead. For the loss scale and for [`Lowbit::updates`], the step is a skipped one.
///
/// If nothing is clipped and nothing overflows, the two give the same bits, but for the order in which
/// micro batches add to the gradient of a parameter that several stages share.
///
/// On one GPU it waits for the last stage, and at its end. Among ranks, or when the monitor reads it, it waits at
/// each stage.
pub struct InBackward<'a, V = ()> {
    optimizer: &'a mut Lowbit,
    sums: GradientSums,
    progress: Progress,
    /// By stage, how many micro batches have gone backward through it.
    passes: HashMap<usize, usize>,
    ties: Ties,
    visitor: V,
    /// A sink cannot fail, so this waits for the end.
    error: Option<Error>,
}

impl Lowbit {
    /// Begins a step of `module` that takes place during its backward pass, with empty `sums` from
    /// [`begin_step`](Self::begin_step). The stages must be made of that module's parameters. Any other
    /// handle to a weight, such as the module if the stages are clones of it, makes the update copy.
    pub fn step_in_backward(
        &mut self,
        lr: impl Into<ModuleLearningRate>,
        module: &impl Module,
        sums: GradientSums,
    ) -> InBackward<'_> {
        let least_norm = self.last_norm.unwrap_or(0.0);
        let problem = "a pipeline has no stage's whole gradient before the end of its pass";
        InBackward {
            error: (self.parallel.pipeline.ranks.size() > 1).then(|| Error::Misuse(problem.into())),
            progress: Progress::new(lr.into(), module, sums.loss_scale, least_norm),
            optimizer: self,
            sums,
            passes: HashMap::new(),
            ties: Ties::default(),
            visitor: (),
        }
    }
}

impl<'a, V> InBackward<'a, V> {
    /// The same step, which shows `visitor` each complete gradient before it is clipped and applied.
    pub fn with_visitor<W: GradientVisitor>(self, visitor: W) -> InBackward<'a, W> {
        let Self { optimizer, sums, progress, passes, ties, error, .. } = self;
        InBackward { optimizer, sums, progress, passes, ties, visitor, error }
    }

    /// Ends the step, given the stages that the pass has returned, or a module that has been put
    /// together from them. Until then, only the first stage that has a shared parameter has its value.
    ///
    /// # Errors
    /// As for [`Lowbit::step`], in a pipeline, or if a stage has not had all micro batches. The stages that
    /// had been updated by then stay so.
    pub fn finish<M: Module>(self, module: M) -> Result<(M, StepReport), Failed<M>> {
        let Self { optimizer, sums, progress, passes, ties, error, .. } = self;
        let (module, tied) = ties.restore(module);
        let wanted = sums.micro_batches;
        let short =
            passes.into_iter().filter(|&(_, had)| had != wanted).max().map(|(stage, had)| {
                Error::Misuse(format!(
                    "stage {stage} has had {had} of the step's {wanted} micro batches"
                ))
            });
        match error.or(short).map_or(tied, Err).and_then(|()| progress.finish(optimizer)) {
            Ok(report) => {
                if let StepOutcome::Applied { gradient_norm, .. } = report.outcome {
                    optimizer.last_norm = Some(gradient_norm);
                }
                Ok((module, report))
            }
            Err(error) => Err(Failed::new(error, module)),
        }
    }
}

impl<S: Module, V: GradientVisitor> Sink<S> for InBackward<'_, V> {
    fn seed(&mut self, loss: Tensor<1>) -> Tensor<1> {
        self.sums.scale_loss(loss)
    }

    fn take(
        &mut self,
        task: Task,
        stage: S,
        gradients: &mut Gradients,
        shared: &HashSet<ParamId>,
    ) -> S {
        if self.error.is_some() {
            return stage;
        }
        self.sums.collect(&stage, gradients);
        let passes = self.passes.entry(task.stage).or_default();
        *passes += 1;
        if *passes != self.sums.micro_batches {
            self.sums.send_all_but(&stage, shared, false);
            return stage;
        }
        let complete = self.sums.split_off(&stage, shared);
        complete.visit_part(&stage, &self.progress.paths, &mut self.visitor);
        let stage = self.ties.loosen(stage, shared);
        self.progress.advance(self.optimizer, stage, complete).unwrap_or_else(|failed| {
            self.error = Some(failed.error);
            *failed.module
        })
    }
}

impl<V> fmt::Debug for InBackward<'_, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InBackward").field("passes", &self.passes).finish_non_exhaustive()
    }
}
