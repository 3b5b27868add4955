//! What a rank sends in a step. docs/parallel.md has the same sums.

use neox_config::{Parallel, Place};
use neox_model::optimizer;
use serde::Serialize;

use crate::state::parks_weights;
use crate::step::Step;

/// The bytes that a rank sends in a step, by where they go. It receives as many from other ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Traffic {
    /// Gradients and weights, to the other replicas.
    pub replicas: u64,
    /// Activations and their gradients, to the ranks that share its stages.
    pub tensor_group: u64,
    /// The same to its neighbours in a pipeline, and a tied table's gradient to the other end.
    pub pipeline: u64,
    /// What offload moves to and from the host or a file, both ways.
    pub offload: u64,
}

impl Traffic {
    /// All of them.
    pub fn total(&self) -> u64 {
        [self.replicas, self.tensor_group, self.pipeline, self.offload]
            .into_iter()
            .fold(0, u64::saturating_add)
    }

    pub(crate) fn of(step @ Step { run, state, own, later, .. }: &Step) -> Self {
        let Parallel { replicas, shards, pipeline, zero_stage, .. } = run.parallel;
        let others = |ranks: usize| (ranks - 1) as f64 / ranks as f64;
        let (passes, stages) = (run.own_micro_batches() as f64, state.stages.len());
        let updates_on_host = run.offload.state != Place::Device;
        let (narrow, own_shards) =
            (state.total(|it| it.whole[0]).used, state.total(|it| it.shards[0]).used);
        let gradients =
            if step.widens() && !updates_on_host { state.widened().used } else { narrow };
        // Blocks are fetched for the backward pass too.
        let ends = state.stages[0].fetched.used + state.stages[stages - 1].fetched.used;
        let fetched = passes * (2.0 * state.total(|it| it.fetched).used - ends);
        let reductions = if zero_stage >= 2 || updates_on_host { passes } else { 1.0 };
        let among_replicas = match zero_stage {
            0 => 2.0 * reductions * gradients,
            _ if parks_weights(run) => reductions * gradients + fetched,
            _ => reductions * gradients + narrow,
        };

        let tokens = run.batch.micro as f64
            * run.sequences_per_sample() as f64
            * run.batch.seq_length as f64;
        let stream =
            passes * tokens * (run.model.hidden * optimizer::precision(run).dtype().size()) as f64;
        let blocks: f64 =
            own.clone().filter(|it| (1..stages - 1).contains(it)).map(|it| state.copies(it)).sum();
        let branches = 1.0 + f64::from(run.model.splits_attention());
        let forward = if run.model.parallel_residual { 1.0 } else { branches };
        let backward = if run.model.shared_norm { 1.0 } else { branches };
        let recomputed = run.recomputation.layers as f64 / run.model.layers as f64;
        let at_ends = f64::from(own.start == 0) + f64::from(*later == 0);
        let sums = blocks * (forward * (1.0 + recomputed) + backward) + at_ends;
        let tied = state.tied_gradient().used / if zero_stage > 0 { replicas as f64 } else { 1.0 };

        let is_away = |place| f64::from(!step.is_here(place));
        let state_bytes = state.total(|it| it.master + it.moments).used;
        // A weight goes to its update and back, unless it waits there.
        let updated = match run.offload.weights {
            Place::Device => f64::from(!step.sums_here()),
            Place::Host => f64::from(!updates_on_host) * is_away(&run.offload.weights),
            Place::File(_) => 1.0,
        };
        let offload = is_away(&run.offload.weights) * fetched / replicas as f64
            + f64::from(!step.sums_here()) * passes * own_shards
            + updated * 2.0 * own_shards
            + f64::from(matches!(run.offload.state, Place::File(_))) * 2.0 * state_bytes;
        Self {
            replicas: (others(replicas) * among_replicas) as u64,
            tensor_group: (2.0 * others(shards) * sums * stream) as u64,
            pipeline: ((2.0 - at_ends) * stream + at_ends * tied * f64::from(pipeline > 1)) as u64,
            offload: offload as u64,
        }
    }
}
