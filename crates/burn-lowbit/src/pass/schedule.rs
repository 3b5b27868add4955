//! The order of a step's work. It knows no tensor, so a memory plan can follow it too.

use std::ops::Range;

use crate::parallel::Pipeline;

/// One stage's work on one micro batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task {
    /// Counted from 0.
    pub micro_batch: usize,
    /// Counted from 0.
    pub stage: usize,
    /// What is done.
    pub action: Action,
}

/// What a [`Task`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Computes the stage's output, which is the next stage's input.
    Forward(Keep),
    /// The same a second time, now with its graph.
    Recompute,
    /// Turns the gradient of its output into those of its input and its parameters, and frees its
    /// graph.
    Backward,
}

/// What a forward task holds on to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    /// Its input and all the activations that going backward needs.
    Graph,
    /// Only its input, to be recomputed from.
    Input,
    /// Nothing: recomputing the stage before it will give it its input again.
    Nothing,
}

/// Takes micro batches forward through all stages, and then backward.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// How many the model has.
    pub stages: usize,
    /// How many the step has.
    pub micro_batches: usize,
    /// Activation checkpointing: the stages between the first and the last keep only the input of each
    /// group of this many, and are recomputed. The gradients are the same either way, bit for bit.
    pub recompute: Option<usize>,
    /// The last so many of those stages are not recomputed. They cost the least memory to keep, since they
    /// are freed before the other stages have gradients.
    pub spared: usize,
}

impl Schedule {
    /// Its tasks, a micro batch at a time. That holds the fewest activations, and all gradients.
    pub fn tasks(self) -> impl Iterator<Item = Task> {
        self.tasks_of(0..self.stages, 0)
    }

    /// Those of this rank of a `pipeline`. With no other rank, they are its [`tasks`](Self::tasks).
    pub fn tasks_in(self, pipeline: &Pipeline) -> impl Iterator<Item = Task> + use<> {
        let later = pipeline.ranks.size() - 1 - pipeline.ranks.rank();
        self.tasks_of(pipeline.own(self.stages), later)
    }

    /// Those of its `own` stages, for a rank that so many `later` ones follow. It takes a micro batch
    /// forward for each of them, and then one forward and one backward in turn. So it holds the activations
    /// of `later + 1` micro batches, however many the step has.
    pub fn tasks_of(self, own: Range<usize>, later: usize) -> impl Iterator<Item = Task> {
        let pass = self.pass(own.clone());
        (0..self.micro_batches + later).flat_map(move |turn| {
            let (forward, backward) = pass.split_at(own.len());
            let halves = [(Some(turn), forward), (turn.checked_sub(later), backward)];
            let tasks = halves.into_iter().flat_map(|(micro_batch, half)| {
                let micro_batch = micro_batch.filter(|&it| it < self.micro_batches);
                half.iter().filter_map(move |&(stage, action)| {
                    Some(Task { micro_batch: micro_batch?, stage, action })
                })
            });
            tasks.collect::<Vec<_>>()
        })
    }

    /// The same tasks in the order that an [update in the backward pass](crate::optim::InBackward)
    /// needs. Each micro batch goes as far as its loss, and back through the last stage. Then each other
    /// stage, or group that is recomputed, goes backward through all micro batches. That holds one
    /// stage's gradients, and what all micro batches keep going forward.
    pub fn tasks_by_stage(self) -> impl Iterator<Item = Task> {
        let (mut legs, mut graphs) = (vec![Vec::new()], 0usize);
        for (stage, action) in self.pass(0..self.stages) {
            legs.last_mut().expect("it starts with one").push((stage, action));
            match action {
                Action::Forward(_) => {}
                Action::Recompute => graphs += 1,
                Action::Backward if graphs > 1 => graphs -= 1,
                Action::Backward => {
                    graphs = 0;
                    legs.push(Vec::new());
                }
            }
        }
        legs.into_iter().flat_map(move |leg| {
            (0..self.micro_batches).flat_map(move |micro_batch| {
                leg.clone().into_iter().map(move |(stage, action)| Task {
                    micro_batch,
                    stage,
                    action,
                })
            })
        })
    }

    fn pass(self, own: Range<usize>) -> Vec<(usize, Action)> {
        let inner = 1..self.stages.saturating_sub(self.spared).saturating_sub(1).min(own.end);
        // The first stage of the group that a stage is recomputed in.
        let start = |stage: usize| {
            let group = self.recompute.filter(|_| inner.contains(&stage))?;
            Some(own.start.max(stage - (stage - 1) % group.max(1)))
        };
        let keep = |stage| match start(stage) {
            None => Keep::Graph,
            Some(start) if start == stage => Keep::Input,
            Some(_) => Keep::Nothing,
        };
        let mut pass: Vec<_> = own.clone().map(|it| (it, Action::Forward(keep(it)))).collect();
        for stage in own.clone().rev() {
            if let Some(first) = start(stage).filter(|&first| start(stage + 1) != Some(first)) {
                pass.extend((first..=stage).map(|stage| (stage, Action::Recompute)));
            }
            pass.push((stage, Action::Backward));
        }
        pass
    }
}
