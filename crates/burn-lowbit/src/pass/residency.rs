//! Brings a stage's parked weights to the device before its tasks, and lets them go after.

use burn::module::{Module, ParamId};

use super::{Action, Task};
use crate::parallel::{Arriving, Parallel, Shelf};

/// It holds two stages at most: the one at work, and the next. Every replica takes the same steps, since
/// they gather together. Each method is given the tasks that are left, of which the first is under way.
pub(super) struct Residency<'a> {
    parallel: &'a Parallel,
    /// By stage, the parameters that are parked.
    parked: Vec<Vec<ParamId>>,
    /// By stage, whether its graphs ask for their weights again. A look-up in a table does not.
    borrows: Vec<bool>,
    shelf: Shelf,
    /// The stage whose weights are on the shelf.
    at_hand: Option<usize>,
    coming: Option<(usize, Arriving)>,
}

impl<'a> Residency<'a> {
    pub fn new(parallel: &'a Parallel, stages: &[impl Module]) -> Self {
        let parked = stages.iter().map(|stage| parallel.depot.ids_in(stage)).collect();
        let (borrows, shelf) = (vec![false; stages.len()], Shelf::default());
        Self { parallel, parked, borrows, shelf, at_hand: None, coming: None }
    }

    fn needs_weights(&self, &Task { stage, action, .. }: &Task) -> bool {
        !self.parked[stage].is_empty() && (action != Action::Backward || self.borrows[stage])
    }

    fn start(&self, stage: usize) -> (usize, Arriving) {
        (stage, self.parallel.start_fetching(&self.parked[stage]))
    }

    pub fn fetch(&mut self, tasks: &[Task]) {
        if !self.parallel.parks_weights() {
            return;
        }
        let (task, later) = (tasks[0], &tasks[1..]);
        if self.needs_weights(&task) && self.at_hand.replace(task.stage) != Some(task.stage) {
            let coming = self.coming.take_if(|(stage, _)| *stage == task.stage);
            self.shelf.put(coming.unwrap_or_else(|| self.start(task.stage)).1());
        }
        if self.coming.is_none() {
            let is_next = |it: &&Task| Some(it.stage) != self.at_hand && self.needs_weights(it);
            self.coming = later.iter().find(is_next).map(|next| self.start(next.stage));
        }
    }

    /// What `forward` makes of stage number `index`, with its weights.
    pub fn lend<S: Module, T>(
        &mut self,
        index: usize,
        stage: &S,
        forward: impl FnOnce(&S) -> T,
    ) -> T {
        if self.parked[index].is_empty() {
            return forward(stage);
        }
        let (output, borrows) = self.shelf.lend(stage, forward);
        self.borrows[index] |= borrows;
        output
    }

    /// Comes before the sink, which may overwrite the weights.
    pub fn release(&mut self, tasks: &[Task]) {
        if !tasks.get(1).is_some_and(|it| Some(it.stage) == self.at_hand && self.needs_weights(it))
        {
            self.at_hand = None;
            self.shelf.clear();
        }
    }
}
