//! The fastest way to take a step that fits in memory.

use std::ops::RangeInclusive;

use neox_config::{Batch, Fit, Run};
use neox_device::DeviceChoice;

use crate::Plan;
use crate::state::State;

/// A plan may be a tenth short, so a micro batch is chosen to leave that much where one can.
const COMFORT: f64 = 0.9;
/// What a pass costs whatever it holds, in tokens. On a CPU that is reading the weights and adding
/// to their gradients, as measured with SmolLM2-135M. A GPU is taken to need far more to be busy.
const PASS_ON_HOST: usize = 64;
const PASS_ON_GPU: usize = 1024;
/// A step that is this much slower than the fastest is as good, so the smaller of the two is taken.
const AS_FAST: f64 = 1.03;
/// Where nothing has room to spare, recomputation must save one part in so many of the peak.
const WORTH_RECOMPUTING: u64 = 50;

/// Chooses a run's micro batch, and how many layers it recomputes.
pub struct Fitter<'a> {
    /// The run, at any micro batch.
    pub run: &'a Run,
    /// The rows of its token table.
    pub vocab: usize,
    /// Where it runs.
    pub device: DeviceChoice,
    /// The padded lengths of its first samples' sequences, in their order; none if all are full.
    pub lengths: &'a [usize],
    /// The micro batches to choose from, of which there is at least one.
    pub micro_batches: &'a [usize],
    /// The numbers of recomputed layers to choose from.
    pub recomputed: RangeInclusive<usize>,
}

impl Fitter<'_> {
    /// The fastest choice that leaves room to spare in `limit` bytes, recomputing only what it must.
    /// Failing that, it is the one that needs least, recomputing only if that saves much.
    pub fn within(&self, limit: u64) -> Result<Fit, burn_lowbit::Error> {
        let (state, (least, most)) =
            (State::new(self.run, self.vocab)?, self.recomputed.clone().into_inner());
        let peak = |fit| {
            Plan::with_state(&self.run_with(fit), &state, self.vocab, self.device).memory.total()
        };
        let is_roomy = |fit| leaves_room(peak(fit), limit);
        let with =
            |recomputed| self.micro_batches.iter().map(move |&micro| Fit { micro, recomputed });

        let mut roomy: Vec<_> = with(least).filter(|&fit| is_roomy(fit)).collect();
        if roomy.is_empty() && least < most {
            let fewest = |fit| {
                let counts: Vec<_> =
                    (least + 1..=most).map(|recomputed| Fit { recomputed, ..fit }).collect();
                counts.get(counts.partition_point(|&fit| !is_roomy(fit))).copied()
            };
            roomy = with(most).filter_map(fewest).collect();
        }
        let choices = match roomy.iter().map(|&fit| self.time(fit)).reduce(f64::min) {
            Some(fastest) => {
                roomy.retain(|&fit| self.time(fit) <= AS_FAST * fastest);
                roomy
            }
            None => with(least).chain(with(most)).collect(),
        };
        let burden = |&fit: &Fit| {
            let peak = peak(fit);
            let worth = if fit.recomputed > least { peak / WORTH_RECOMPUTING } else { 0 };
            (peak > limit, peak + worth)
        };
        Ok(choices.into_iter().min_by_key(burden).expect("there is a micro batch"))
    }

    fn run_with(&self, Fit { micro, recomputed }: Fit) -> Run {
        let batch =
            Batch { micro, accumulation: self.run.batch.global() / micro, ..self.run.batch };
        Run { batch, ..self.run.clone() }.recomputing(recomputed)
    }

    fn time(&self, fit: Fit) -> f64 {
        step_time(&self.run_with(fit), self.device, self.lengths)
    }
}

pub(crate) fn leaves_room(peak: u64, limit: u64) -> bool {
    peak as f64 <= COMFORT * limit as f64
}

/// In forward passes of a token, for sequences of these `lengths`, or full ones. A larger micro batch has
/// fewer passes, but pads more samples to its longest, and leaves a pipeline idle for longer.
pub(crate) fn step_time(run: &Run, device: DeviceChoice, lengths: &[usize]) -> f64 {
    let pass = if device.uses_host_memory() { PASS_ON_HOST } else { PASS_ON_GPU };
    let sequences = run.batch.micro * run.sequences_per_sample();
    let of_batch = |batch: &[usize]| pass + batch.len() * batch.iter().max().unwrap_or(&0);
    let tokens: usize = match lengths {
        [] => run.batch.accumulation * (pass + sequences * run.batch.seq_length),
        lengths => lengths.chunks(sequences).map(of_batch).sum(),
    };
    tokens as f64 * run.passes() * run.pipeline_stretch()
}

/// Every micro batch that keeps the global batch of `run`, and that its replicas can share.
pub fn micro_batches(run: &Run) -> impl Iterator<Item = usize> {
    let (global, replicas) = (run.batch.global(), run.parallel.replicas);
    let each = global / run.parallel.batch_ranks as usize;
    (1..=each.isqrt())
        .filter(move |&size| each.is_multiple_of(size))
        .flat_map(move |size| [size, each / size])
        .filter(move |micro| (global / micro).is_multiple_of(replicas))
}
