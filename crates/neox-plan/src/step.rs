//! Follows a step's schedule, and finds what each phase holds at its fullest beside the weights and
//! their state. A test holds each against the allocator's count.

use std::collections::BTreeMap;
use std::ops::Range;

use burn_lowbit::pass::{Action, Keep, Schedule, Task};
use neox_config::{Parallel, Place, Recomputation, Run, Update};
use neox_device::DeviceChoice;
use neox_metrics::Phase;
use neox_model::optimizer;

use crate::activations::Activations;
use crate::blocks::{Blocks, MIB};
use crate::state::{Stage, State, parks_weights};

/// What a rank sends through MPI at a time.
const MPI_ROUND: f64 = 4.0 * MIB;
/// The micro batches that are followed through a pipeline, so that a plan of any config is quick.
const MOST_LATER: usize = 256;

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
    /// The rank's stages, and how many ranks of its pipeline follow it.
    pub own: Range<usize>,
    pub later: usize,
}

impl Step<'_> {
    pub fn phases(&self) -> BTreeMap<Phase, Blocks> {
        let mut phases = self.pass();
        phases.insert(Phase::Loading, self.loading());
        if !self.updates_in_backward() {
            let figures = self.parameter_figures(self.state.widened());
            phases.insert(
                Phase::Optimizer,
                (self.sums() + figures.or(self.updating())).when(self.sums_here()),
            );
        }
        phases
    }

    fn pass(&self) -> BTreeMap<Phase, Blocks> {
        let Self { run, state, .. } = *self;
        let activations = Activations::new(run, self.vocab, self.device);
        let (stream, stages) = (activations.stream(), state.stages.len());
        let (in_backward, all) = (self.updates_in_backward(), run.own_micro_batches());
        // Once a pipeline is full, the first, the second and the last micro batch are the fullest.
        let micro_batches = all.min(3 + self.later.min(MOST_LATER));
        let schedule = Schedule { stages, micro_batches, ..schedule(run) };
        let tasks: Vec<_> = if in_backward {
            schedule.tasks_by_stage().collect()
        } else {
            schedule.tasks_of(self.own.clone(), self.later).collect()
        };
        let costs = activations.of_stages(&state.stages);
        // For each micro batch, what each stage keeps, and last the gradient that is on its way back.
        let mut kept = vec![vec![Blocks::NONE; stages + 1]; micro_batches];
        let mut sums = vec![Blocks::NONE; stages];
        let mut phases = BTreeMap::<_, Blocks>::new();
        let mut raise = |phase, peak| {
            let fullest = phases.entry(phase).or_default();
            *fullest = fullest.or(peak);
        };
        for (done, &task @ Task { micro_batch, stage, action }) in tasks.iter().enumerate() {
            (kept[micro_batch][stage], kept[micro_batch][stages]) = (Blocks::NONE, Blocks::NONE);
            let mut each: Vec<Blocks> = kept.iter().map(|it| it.iter().copied().sum()).collect();
            let own = each.remove(micro_batch);
            let left_out = each.last().map_or(Blocks::NONE, |&like| like * (all - micro_batches));
            let waiting = own + left_out.when(in_backward) + each.into_iter().sum();
            let waiting = waiting + self.fetched(&tasks[done..]);
            let others = |sums: &[Blocks]| waiting + sums.iter().copied().sum();
            let (costs, held) = (&costs[stage], others(&sums));
            // The last of a rank's graphs has its output, which the next rank has too.
            let output = stream.when(stage + 1 == self.own.end && self.later > 0);
            let (peak, keeps) = match action {
                Action::Forward(Keep::Graph) => {
                    (held + costs.with_graph, costs.graph.times(state.copies(stage)) + output)
                }
                Action::Forward(Keep::Input) => {
                    (held + costs.without_graph, stream.times(state.depth))
                }
                Action::Forward(Keep::Nothing) => (held + costs.without_graph, Blocks::NONE),
                Action::Recompute => {
                    (held + self.under_way() + stream + costs.with_graph, costs.graph)
                }
                Action::Backward => {
                    let gradients = &state.stages[stage];
                    // A tied head's gradient waits for that of the embedding, and whole if there is room.
                    if run.model.tied_head && stage + 1 == stages && self.own.start == 0 {
                        let table = activations.table_gradient() * (1 + usize::from(self.widens()));
                        let sum = self.sum_of(&state.stages[0]).when(self.sums_here());
                        sums[0] = sums[0].or(if self.is_frugal() { sum } else { table });
                    }
                    let copies = if in_backward { 1.0 } else { state.copies(stage) };
                    sums[stage] = self.sum_of(gradients).times(copies).when(self.sums_here());
                    let fresh = gradients.whole[0]
                        .when(self.widens() || self.keeps_shards() || self.is_frugal());
                    let peak = (held + costs.backward).or(others(&sums) + fresh + stream);
                    kept[micro_batch][stages] = stream.when(stage > self.own.start);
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

    /// The parked weights that are on the device for the first of `tasks`: its own, and the next stage's.
    fn fetched(&self, tasks: &[Task]) -> Blocks {
        let (stages, replicas) = (&self.state.stages, self.run.parallel.replicas);
        if !parks_weights(self.run) || replicas == 1 && self.is_here(&self.run.offload.weights) {
            return Blocks::NONE;
        }
        // Neither a look-up nor the head goes backward by its weights.
        let needs =
            |it: &&Task| it.action != Action::Backward || (1..stages.len() - 1).contains(&it.stage);
        let own = tasks.first().filter(needs).map(|it| it.stage);
        let next = tasks[1..].iter().filter(needs).map(|it| it.stage).find(|&it| Some(it) != own);
        let sent = next.map_or(Blocks::NONE, |it| stages[it].parked).when(replicas > 1);
        own.into_iter().chain(next).map(|it| stages[it].fetched).sum::<Blocks>() + sent
    }

    /// Whether what waits in `place` takes the memory that is planned.
    pub fn is_here(&self, place: &Place) -> bool {
        *place == Place::Device || *place == Place::Host && self.device == DeviceChoice::Cpu
    }

    /// The same for the sums of gradients and the update, which are the host's if the state is offloaded.
    pub fn sums_here(&self) -> bool {
        self.run.offload.state == Place::Device || self.device == DeviceChoice::Cpu
    }

    /// Whether gradients leave a stage at a time.
    fn is_frugal(&self) -> bool {
        parks_weights(self.run) || self.run.offload.state != Place::Device
    }

    fn updates_in_backward(&self) -> bool {
        self.run.optimizer.update == Update::InBackward
    }

    /// The most gradients that one update takes: those of a whole step, or of a stage.
    pub fn sums(&self) -> Blocks {
        match self.updates_in_backward() {
            true => self.state.most(|gradients| self.sum_of(gradients)),
            false => self.state.total(|gradients| self.sum_of(gradients)),
        }
    }

    fn sum_of(&self, gradients: &Stage) -> Blocks {
        let sums = if self.keeps_shards() { gradients.shards } else { gradients.whole };
        sums[usize::from(self.widens())]
    }

    pub fn widens(&self) -> bool {
        let is_narrow = self.run.precision != neox_config::Precision::Fp32;
        is_narrow && self.run.batch.accumulation > 1 && self.run.optimizer.fp32_gradients
    }

    /// Whether a gradient gives way to this replica's shard of it as soon as it is made.
    fn keeps_shards(&self) -> bool {
        let Parallel { replicas, zero_stage, .. } = self.run.parallel;
        let is_prompt = self.run.own_micro_batches() == 1 || self.is_frugal();
        replicas > 1 && (zero_stage >= 2 || zero_stage == 1 && is_prompt)
    }

    /// The most that travels among replicas: two buckets of whole gradients that are to become
    /// shards, the shards of one, and MPI's buffers. A bucket overshoots by up to one tensor.
    fn under_way(&self) -> Blocks {
        let (replicas, state) = (self.run.parallel.replicas, self.state);
        let element = optimizer::precision(self.run).dtype().size();
        let wanted = (optimizer::bucket_len(self.run) * element) as f64;
        let all = match self.updates_in_backward() || self.is_frugal() {
            true => state.most(|gradients| gradients.whole[0]),
            false => state.total(|gradients| gradients.whole[0]),
        };
        let all = all.when(replicas > 1);
        let bucket = all.used.min(wanted + state.stages[self.own.start.max(1)].whole[0].largest);
        let travelling =
            |bytes, count| Blocks::one(bytes) * count + Blocks::one(bytes / replicas as f64);
        travelling(bucket, if self.is_frugal() { 1 } else { 2 }).when(self.keeps_shards())
            + travelling(bucket.min(MPI_ROUND), 2).when(self.device == DeviceChoice::Cpu)
    }

    /// Flex copies the zeros of each new tensor of state. That shows when the last one is made.
    /// A shard is cut from a whole tensor.
    fn loading(&self) -> Blocks {
        let shards = self.run.parallel.shards;
        let whole = Blocks::one(self.state.widened().largest * shards as f64);
        let zeros = self.state.last_state.when(self.device == DeviceChoice::Cpu);
        // A stage is built whole, and only then parked.
        let is_wide = optimizer::loading_type(self.run) != optimizer::precision(self.run).dtype();
        let built = self.state.most(|it| it.fetched) * (1 + usize::from(is_wide));
        zeros.or(whole.when(shards > 1)).or(self.state.coding) + built
    }

    /// A replica copies out its shard of a weight, and gathers the whole anew.
    fn updating(&self) -> Blocks {
        let largest = self.state.most(|it| it.weights).largest;
        let shard = Blocks::one(largest / self.run.parallel.replicas as f64);
        (shard * 3).when(self.divides_state()).or(self.state.updating + self.state.brought)
    }

    pub fn divides_state(&self) -> bool {
        self.run.parallel.replicas > 1 && self.run.parallel.zero_stage > 0
    }

    /// What the leader gathers of its largest tensor in a save, if ranks divide any.
    pub fn gathering(&self) -> Blocks {
        let Parallel { replicas, zero_stage, shards, .. } = self.run.parallel;
        let dividing = if zero_stage > 0 { replicas } else { 1 };
        let own = self.state.most(|it| it.moments + it.master).largest;
        let shard =
            (own * dividing as f64).max(self.state.most(|it| it.weights + it.fetched).largest);
        let gathers = dividing * shards * self.run.parallel.pipeline > 1;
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
