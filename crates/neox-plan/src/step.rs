//! Follows a step's schedule, and finds what each phase holds at its fullest beside the weights and
//! their state. A test holds each against the allocator's count.

use std::collections::BTreeMap;

use burn_lowbit::pass::{Action, Keep, Schedule, Task};
use neox_config::{Parallel, Recomputation, Run, Update};
use neox_device::DeviceChoice;
use neox_metrics::Phase;
use neox_model::optimizer;

use crate::activations::Activations;
use crate::blocks::{Blocks, MIB};
use crate::state::{Gradients, State};

/// What a rank sends through MPI at a time.
const MPI_ROUND: f64 = 4.0 * MIB;

/// The order in which a replica does the work of a step.
pub fn schedule(run: &Run) -> Schedule {
    let (stages, micro_batches) = (run.model.stages(), run.own_micro_batches());
    let Recomputation { layers, group } = run.recomputation;
    let (recompute, spared) =
        ((layers > 0).then_some(group), run.model.layers.saturating_sub(layers));
    Schedule { stages, micro_batches, recompute, spared }
}

/// The phase that a task of `schedule` is counted in.
pub fn phase_of(task: Task, schedule: Schedule) -> Phase {
    match task.action {
        _ if task.stage + 1 == schedule.stages => Phase::LossHead,
        Action::Forward(_) => Phase::Forward,
        Action::Recompute | Action::Backward => Phase::Backward,
    }
}

pub(crate) struct Step<'a> {
    pub run: &'a Run,
    pub state: &'a State,
    pub vocab: usize,
    pub device: DeviceChoice,
}

impl Step<'_> {
    pub fn phases(&self) -> BTreeMap<Phase, Blocks> {
        let mut phases = self.pass();
        phases.insert(Phase::Loading, self.loading());
        if !self.updates_in_backward() {
            let figures = self.parameter_figures(self.state.widened());
            phases.insert(Phase::Optimizer, self.sums() + figures.or(self.updating()));
        }
        phases
    }

    fn pass(&self) -> BTreeMap<Phase, Blocks> {
        let Self { run, state, .. } = *self;
        let activations = Activations::new(run, self.vocab, self.device);
        let (stream, stages) = (activations.stream(), state.gradients.len());
        let (in_backward, all) = (self.updates_in_backward(), run.own_micro_batches());
        // The first, the second and the last micro batch are the fullest.
        let micro_batches = all.min(3);
        let schedule = Schedule { stages, micro_batches, ..schedule(run) };
        let tasks: Vec<_> = if in_backward {
            schedule.tasks_by_stage().collect()
        } else {
            schedule.tasks().collect()
        };
        let costs = activations.of_stages(&state.gradients);
        // For each micro batch, what each stage keeps, and last the gradient that is on its way back.
        let mut kept = vec![vec![Blocks::NONE; stages + 1]; micro_batches];
        let mut sums = vec![Blocks::NONE; stages];
        let mut phases = BTreeMap::<_, Blocks>::new();
        let mut raise = |phase, peak| {
            let fullest = phases.entry(phase).or_default();
            *fullest = fullest.or(peak);
        };
        for task @ Task { micro_batch, stage, action } in tasks {
            (kept[micro_batch][stage], kept[micro_batch][stages]) = (Blocks::NONE, Blocks::NONE);
            let mut each: Vec<Blocks> = kept.iter().map(|it| it.iter().copied().sum()).collect();
            let own = each.remove(micro_batch);
            let left_out = each.last().map_or(Blocks::NONE, |&like| like * (all - micro_batches));
            let waiting = own + left_out + each.into_iter().sum();
            let others = |sums: &[Blocks]| waiting + sums.iter().copied().sum();
            let (costs, held) = (&costs[stage], others(&sums));
            let (peak, keeps) = match action {
                Action::Forward(Keep::Graph) => {
                    (held + costs.with_graph, costs.graph.times(state.copies(stage)))
                }
                Action::Forward(Keep::Input) => {
                    (held + costs.without_graph, stream.times(state.depth))
                }
                Action::Forward(Keep::Nothing) => (held + costs.without_graph, Blocks::NONE),
                Action::Recompute => {
                    (held + self.under_way() + stream + costs.with_graph, costs.graph)
                }
                Action::Backward => {
                    let gradients = &state.gradients[stage];
                    // A tied head's gradient waits, whole, for that of the embedding.
                    let is_tied = run.model.tied_head && stage + 1 == stages;
                    let table = activations.table_gradient().when(is_tied);
                    sums[0] = sums[0].or(table * (1 + usize::from(self.widens())));
                    let copies = if in_backward { 1.0 } else { state.copies(stage) };
                    sums[stage] = self.sum_of(gradients).times(copies);
                    let fresh = gradients.whole[0].when(self.widens() || self.keeps_shards());
                    let peak = (held + costs.backward).or(others(&sums) + fresh + stream);
                    kept[micro_batch][stages] = stream.when(stage > 0);
                    if in_backward && micro_batch + 1 == micro_batches {
                        let passing =
                            self.parameter_figures(gradients.whole[1]).or(self.updating());
                        raise(Phase::Optimizer, others(&sums) + stream.when(stage > 0) + passing);
                        sums[stage] = Blocks::NONE;
                    }
                    (peak + self.under_way().when(stage + 1 < stages || in_backward), Blocks::NONE)
                }
            };
            kept[micro_batch][stage] = keeps;
            raise(phase_of(task, schedule), peak);
        }
        phases
    }

    fn updates_in_backward(&self) -> bool {
        self.run.optimizer.update == Update::InBackward
    }

    /// The most gradients that one update takes: those of a whole step, or of a stage.
    pub fn sums(&self) -> Blocks {
        let each = self.state.gradients.iter().map(|gradients| self.sum_of(gradients));
        match self.updates_in_backward() {
            true => each.fold(Blocks::NONE, Blocks::or),
            false => self.state.total(|gradients| self.sum_of(gradients)),
        }
    }

    fn sum_of(&self, gradients: &Gradients) -> Blocks {
        let sums = if self.keeps_shards() { gradients.shards } else { gradients.whole };
        sums[usize::from(self.widens())]
    }

    fn widens(&self) -> bool {
        let is_narrow = self.run.precision != neox_config::Precision::Fp32;
        is_narrow && self.run.batch.accumulation > 1 && self.run.optimizer.fp32_gradients
    }

    /// Whether a gradient gives way to this replica's shard of it as soon as it is made.
    fn keeps_shards(&self) -> bool {
        let Parallel { replicas, zero_stage, .. } = self.run.parallel;
        replicas > 1 && (zero_stage == 2 || zero_stage == 1 && self.run.own_micro_batches() == 1)
    }

    /// The most that travels among replicas: two buckets of whole gradients that are to become
    /// shards, the shards of one, and MPI's buffers. A bucket overshoots by up to one tensor.
    fn under_way(&self) -> Blocks {
        let (replicas, state) = (self.run.parallel.replicas, self.state);
        let element = optimizer::precision(self.run).dtype().size();
        let wanted = (optimizer::bucket_len(self.run) * element) as f64;
        let all = match self.updates_in_backward() {
            true => state.gradients.iter().map(|it| it.whole[0]).fold(Blocks::NONE, Blocks::or),
            false => state.total(|gradients| gradients.whole[0]),
        };
        let all = all.when(replicas > 1);
        let bucket = all.used.min(wanted + state.gradients[1].whole[0].largest);
        let travelling = |bytes| Blocks::one(bytes) * 2 + Blocks::one(bytes / replicas as f64);
        travelling(bucket).when(self.keeps_shards())
            + travelling(bucket.min(MPI_ROUND)).when(self.device == DeviceChoice::Cpu)
    }

    /// Flex copies the zeros of each new tensor of state. That shows when the last one is made.
    /// A shard is cut from a whole tensor.
    fn loading(&self) -> Blocks {
        let shards = self.run.parallel.shards;
        let whole = Blocks::one(self.state.widened().largest * shards as f64);
        let zeros = self.state.last_state.when(self.device == DeviceChoice::Cpu);
        zeros.or(whole.when(shards > 1)).or(self.state.coding)
    }

    /// A replica copies out its shard of a weight, and gathers the whole anew.
    fn updating(&self) -> Blocks {
        let shard = Blocks::one(self.state.weights.largest / self.run.parallel.replicas as f64);
        (shard * 3).when(self.divides_state()).or(self.state.updating)
    }

    pub fn divides_state(&self) -> bool {
        self.run.parallel.replicas > 1 && self.run.parallel.zero_stage > 0
    }

    /// What the leader gathers of its largest tensor in a save, if ranks divide any.
    pub fn gathering(&self) -> Blocks {
        let Parallel { replicas, zero_stage, shards, .. } = self.run.parallel;
        let dividing = if zero_stage > 0 { replicas } else { 1 };
        let own = self.state.moments.or(self.state.master).largest;
        let shard = (own * dividing as f64).max(self.state.weights.largest);
        let gathers = dividing * shards > 1;
        let in_replica = Blocks::one(own) + Blocks::one(shard);
        let in_model = Blocks::one(shard) + Blocks::one(shard * shards as f64);
        in_replica.or(in_model.when(shards > 1)).when(gathers && self.device.uses_host_memory())
    }

    /// TensorBoard's figures take two FP32 copies of each of the parameters that are so `widened`.
    fn parameter_figures(&self, widened: Blocks) -> Blocks {
        let wanted = self.run.tensorboard.as_ref().is_some_and(|board| {
            board.gradient_norms || board.gradient_zeros || board.parameter_norms
        });
        (Blocks::one(widened.largest) * 2).when(wanted)
    }
}
