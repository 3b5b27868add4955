//! Carries out tasks on stages, and knows no model.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::Range;

use burn::module::{Module, ParamId, list_param_ids};
use burn::tensor::{Gradients, Tensor};
use lowbit_kernels::backward_from;

use super::neighbours::{Neighbours, Side};
use super::residency::Residency;
use super::{Action, Keep, Task};
use crate::Parallel;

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

/// Runs stages in one process's place among others. Parked weights come to the device a stage ahead of
/// their use, and in a pipeline, activations and their gradients pass between neighbours.
///
/// The default is for a module that has all its weights.
pub struct Executor<'a> {
    parallel: Parallel,
    announce: Box<dyn FnMut(Task) + 'a>,
}

impl Default for Executor<'_> {
    fn default() -> Self {
        Self::new(&Parallel::default())
    }
}

impl fmt::Debug for Executor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Executor").finish_non_exhaustive()
    }
}

impl<'a> Executor<'a> {
    /// For the module of an optimizer that has this [`parallel`](crate::Lowbit::parallel). All its
    /// processes must then take every pass together.
    pub fn new(parallel: &Parallel) -> Self {
        Self { parallel: parallel.clone(), announce: Box::new(|_| ()) }
    }

    /// The same, which tells `announce` of each task as it begins.
    #[must_use]
    pub fn announcing(self, announce: impl FnMut(Task) + 'a) -> Self {
        Self { announce: Box::new(announce), ..self }
    }

    /// Carries out `tasks` in their order, and returns the stages. `batch` is asked for each micro batch
    /// at its first task.
    ///
    /// # Panics
    /// If a task comes before one that it depends on, or a stage's output does not depend on its input.
    pub fn run<const D: usize, S: Stage<D>>(
        mut self,
        stages: Vec<S>,
        tasks: impl IntoIterator<Item = Task>,
        mut batch: impl FnMut(usize) -> S::Batch,
        sink: &mut impl Sink<S>,
    ) -> Vec<S> {
        let (tasks, mut pass) = (Vec::from_iter(tasks), Pass::new(&self.parallel, &stages));
        let shared = shared_with_earlier(&stages[pass.own.clone()]);
        let mut stages: Vec<_> = stages.into_iter().map(Some).collect();
        let mut under_way = HashMap::new();
        for (done, &task @ Task { micro_batch, stage: index, action }) in tasks.iter().enumerate() {
            (self.announce)(task);
            let flight =
                under_way.entry(micro_batch).or_insert_with(|| Flight::new(batch(micro_batch)));
            let mut stage = stages[index].take().expect("it was put back");
            if action != Action::Backward {
                pass.forward(flight, &stage, &tasks[done..]);
            } else if let Some(mut gradients) =
                pass.backward(flight, &tasks[done..], |it| sink.seed(it))
            {
                stage = sink.take(task, stage, &mut gradients, &shared[index - pass.own.start]);
            }
            if action == Action::Backward && index == pass.own.start {
                under_way.remove(&micro_batch);
            }
            stages[index] = Some(stage);
        }
        stages.into_iter().flatten().collect()
    }

    /// What the last stage makes of each of `batches`, outside autodiff. In a pipeline, only the last rank
    /// gets those.
    pub fn evaluate<const D: usize, S: Stage<D>>(
        mut self,
        stages: &[S],
        batches: Vec<S::Batch>,
    ) -> Vec<Tensor<D>> {
        let (mut pass, action) =
            (Pass::new(&self.parallel, stages), Action::Forward(Keep::Nothing));
        let own =
            |micro_batch| pass.own.clone().map(move |stage| Task { micro_batch, stage, action });
        let tasks: Vec<_> = (0..batches.len()).flat_map(own).collect();
        let (mut outputs, mut rest) = (Vec::new(), &tasks[..]);
        for mut flight in batches.into_iter().map(Flight::new) {
            for stage in &stages[pass.own.clone()] {
                (self.announce)(rest[0]);
                pass.forward(&mut flight, stage, rest);
                rest = &rest[1..];
            }
            outputs.extend(flight.inputs.remove(&stages.len()));
        }
        outputs
    }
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
    /// The stage that has gone backward last, and the gradient of its input.
    gone_backward: Option<(usize, Tensor<D>)>,
}

impl<const D: usize, B> Flight<D, B> {
    fn new(batch: B) -> Self {
        Self { batch, inputs: HashMap::new(), graphs: HashMap::new(), gone_backward: None }
    }
}

/// What all the micro batches of one call share. Each method does the first of the `tasks` that are left.
struct Pass<'a, const D: usize> {
    /// The stages that run here, and how many the model has.
    own: Range<usize>,
    count: usize,
    residency: Residency<'a>,
    neighbours: Neighbours<'a, D>,
}

impl<'a, const D: usize> Pass<'a, D> {
    fn new(parallel: &'a Parallel, stages: &[impl Module]) -> Self {
        Self {
            own: parallel.pipeline.own(stages.len()),
            count: stages.len(),
            residency: Residency::new(parallel, stages),
            neighbours: Neighbours::new(&parallel.pipeline, stages),
        }
    }

    fn forward<S: Stage<D>>(
        &mut self,
        flight: &mut Flight<D, S::Batch>,
        stage: &S,
        tasks: &[Task],
    ) {
        let Task { stage: index, action, .. } = tasks[0];
        let keep = if let Action::Forward(keep) = action { keep } else { Keep::Graph };
        let is_new = action != Action::Recompute;
        if is_new && index == self.own.start && index > 0 {
            flight.inputs.insert(index, self.neighbours.receive(Side::Previous));
        }
        let input = match keep {
            Keep::Input => flight.inputs.get(&index).cloned(),
            Keep::Graph | Keep::Nothing => flight.inputs.remove(&index),
        };
        assert_eq!(input.is_some(), index > 0, "stage {index} runs forward once it has its input");
        self.residency.fetch(tasks);
        let batch = &flight.batch;
        let output = if keep == Keep::Graph {
            let input = input.map(|x| x.autodiff().require_grad());
            let output = self.residency.lend(index, stage, |it| it.forward(input.clone(), batch));
            flight.graphs.insert(index, (input, output.clone()));
            output.inner()
        } else {
            self.residency.lend(index, &stage.valid(), |it| it.forward(input, batch))
        };
        self.residency.release(tasks);
        let end = flight.gone_backward.as_ref().map_or(self.own.end, |&(stage, _)| stage);
        if index + 1 < end || index + 1 == self.count {
            flight.inputs.insert(index + 1, output);
        } else if is_new {
            self.neighbours.send(Side::Next, output);
        }
    }

    /// `None` for a first stage that is frozen, and so has nothing to differentiate.
    fn backward<B>(
        &mut self,
        flight: &mut Flight<D, B>,
        tasks: &[Task],
        seed: impl FnOnce(Tensor<1>) -> Tensor<1>,
    ) -> Option<Gradients> {
        let index = tasks[0].stage;
        let (later, gradient) = match flight.gone_backward.take() {
            Some((later, gradient)) => (later, Some(gradient)),
            None if self.own.end == self.count => (self.count, None),
            None => (self.own.end, Some(self.neighbours.receive(Side::Next))),
        };
        assert_eq!(index + 1, later, "stages go backward from the last to the first");
        let (input, output) =
            flight.graphs.remove(&index).expect("a stage goes backward by its graph");
        self.residency.fetch(tasks);
        let mut gradients = match gradient {
            None => Some(seed(output.reshape([1])).backward()),
            Some(_) if index == 0 && !(output.is_autodiff() && output.is_tracked()) => None,
            Some(gradient) => Some(backward_from(output, gradient)),
        };
        self.residency.release(tasks);
        if let Some((input, gradients)) = input.zip(gradients.as_mut()) {
            let gradient = input.grad_remove(gradients).expect("a stage depends on its input");
            match index == self.own.start {
                true => self.neighbours.send(Side::Previous, gradient),
                false => flight.gone_backward = Some((index, gradient)),
            }
        }
        gradients
    }
}
