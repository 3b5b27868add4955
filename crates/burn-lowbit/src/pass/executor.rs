//! Carries out tasks on stages, and knows no model.

use std::collections::{HashMap, HashSet};

use burn::module::{Module, ParamId, list_param_ids};
use burn::tensor::{Gradients, Tensor};
use lowbit_kernels::backward_from;

use super::{Action, Keep, Task};

/// One link of a model, whose activations have rank `D`. Links of several kinds go into an enum.
pub trait Stage<const D: usize>: Module {
    /// All else that a stage may need of a micro batch: tokens, targets, masks, a random key.
    type Batch;

    /// The first stage has no `input`. The last returns the micro batch's mean loss, as a tensor of
    /// one element.
    ///
    /// A stage that is recomputed must give the same values again, so it must draw any dropout from a
    /// key in `batch`, and not from the device's generator.
    fn forward(&self, input: Option<Tensor<D>>, batch: &Self::Batch) -> Tensor<D>;
}

/// Where gradients go. The optimizer has two: [`GradientSums`](crate::optim::GradientSums) keeps them
/// for a step, and [`InBackward`](crate::optim::InBackward) applies them at once.
pub trait Sink<S> {
    /// What to backpropagate in place of a micro batch's loss.
    fn seed(&mut self, loss: Tensor<1>) -> Tensor<1>;

    /// Takes what a `task` adds to the gradients of `stage`, and returns the stage, which it may
    /// have updated. An earlier stage has the `shared` parameters too, and is yet to add to theirs.
    fn take(
        &mut self,
        task: Task,
        stage: S,
        gradients: &mut Gradients,
        shared: &HashSet<ParamId>,
    ) -> S;
}

/// Where a stage's weights are between its tasks. A graph holds on to the weights that made it.
pub trait Residency<S> {
    /// `stage`, with its weights ready for `task`.
    fn fetch(&mut self, task: Task, stage: S) -> S;

    /// `stage`, as it is to wait once `task` is done.
    fn release(&mut self, task: Task, stage: S) -> S;
}

/// All weights stay on their device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Resident;

impl<S> Residency<S> for Resident {
    fn fetch(&mut self, _: Task, stage: S) -> S {
        stage
    }

    fn release(&mut self, _: Task, stage: S) -> S {
        stage
    }
}

/// Carries out `tasks` in their order, and returns the stages. `batch` is asked for each micro batch
/// at its first task.
///
/// # Panics
/// If a task comes before one that it depends on, or a stage's output does not depend on its input.
pub fn run<const D: usize, S: Stage<D>>(
    stages: Vec<S>,
    tasks: impl IntoIterator<Item = Task>,
    mut batch: impl FnMut(usize) -> S::Batch,
    sink: &mut impl Sink<S>,
    residency: &mut impl Residency<S>,
) -> Vec<S> {
    let (count, shared) = (stages.len(), shared_with_earlier(&stages));
    let mut stages: Vec<_> = stages.into_iter().map(Some).collect();
    let mut under_way = HashMap::new();
    for task @ Task { micro_batch, stage: index, action } in tasks {
        let flight =
            under_way.entry(micro_batch).or_insert_with(|| Flight::new(batch(micro_batch), count));
        let mut stage = residency.fetch(task, stages[index].take().expect("it was put back"));
        match action {
            Action::Forward(keep) => flight.forward(index, &stage, keep),
            Action::Recompute => flight.forward(index, &stage, Keep::Graph),
            Action::Backward => {
                if let Some(mut gradients) = flight.backward(index, |loss| sink.seed(loss)) {
                    stage = sink.take(task, stage, &mut gradients, &shared[index]);
                }
                if index == 0 {
                    under_way.remove(&micro_batch);
                }
            }
        }
        stages[index] = Some(residency.release(task, stage));
    }
    stages.into_iter().flatten().collect()
}

fn shared_with_earlier(stages: &[impl Module]) -> Vec<HashSet<ParamId>> {
    let mut seen = HashSet::new();
    let shared = |own: HashSet<_>| own.into_iter().filter(|&id| !seen.insert(id)).collect();
    stages.iter().map(|stage| list_param_ids(stage).into_iter().collect()).map(shared).collect()
}

/// A micro batch between its first task and its last.
struct Flight<const D: usize, B> {
    batch: B,
    /// By stage, and outside autodiff.
    inputs: HashMap<usize, Tensor<D>>,
    /// The input and the output of each stage that has its graph.
    graphs: HashMap<usize, (Option<Tensor<D>>, Tensor<D>)>,
    /// The stages that have not gone backward yet.
    left: usize,
    /// That of the output of the last of those, unless that is the loss.
    gradient: Option<Tensor<D>>,
}

impl<const D: usize, B> Flight<D, B> {
    fn new(batch: B, stages: usize) -> Self {
        Self { batch, inputs: HashMap::new(), graphs: HashMap::new(), left: stages, gradient: None }
    }

    fn forward(&mut self, index: usize, stage: &impl Stage<D, Batch = B>, keep: Keep) {
        let input = match keep {
            Keep::Input => self.inputs.get(&index).cloned(),
            Keep::Graph | Keep::Nothing => self.inputs.remove(&index),
        };
        assert_eq!(input.is_some(), index > 0, "stage {index} runs forward once it has its input");
        let output = if keep == Keep::Graph {
            let input = input.map(|x| x.autodiff().require_grad());
            let output = stage.forward(input.clone(), &self.batch);
            self.graphs.insert(index, (input, output.clone()));
            output
        } else {
            stage.valid().forward(input, &self.batch)
        };
        if index + 1 < self.left {
            self.inputs.insert(index + 1, output.inner());
        }
    }

    /// `None` for a first stage that is frozen, and so has nothing to differentiate.
    fn backward(
        &mut self,
        index: usize,
        seed: impl FnOnce(Tensor<1>) -> Tensor<1>,
    ) -> Option<Gradients> {
        assert_eq!(index + 1, self.left, "stages go backward from the last to the first");
        let (input, output) =
            self.graphs.remove(&index).expect("a stage goes backward by its graph");
        self.left = index;
        let mut gradients = match self.gradient.take() {
            None => seed(output.reshape([1])).backward(),
            Some(_) if index == 0 && !(output.is_autodiff() && output.is_tracked()) => return None,
            Some(gradient) => backward_from(output, gradient),
        };
        self.gradient =
            input.map(|x| x.grad_remove(&mut gradients).expect("a stage depends on its input"));
        Some(gradients)
    }
}
