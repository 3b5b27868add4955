//! The fastest way to take a step that fits in memory.

use neox_config::{Batch, Fit, Run};
use neox_device::DeviceChoice;

use crate::Plan;
use crate::state::State;

/// A plan may be a tenth short, so a micro batch is chosen to leave that much where one can.
pub(crate) const COMFORT: f64 = 0.9;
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
    /// Whether recomputation is to be chosen too.
    pub may_recompute: bool,
}

impl Fitter<'_> {
    /// The fastest choice that leaves room to spare in `limit` bytes, recomputing only what it must.
    /// Failing that, it is the one that needs least, recomputing only if that saves much.
    pub fn within(&self, limit: u64) -> Result<Fit, burn_lowbit::Error> {
        let (state, own) = (State::new(self.run, self.vocab)?, self.run.recomputed_layers());
        let peak = |fit| self.peak(fit, &state);
        let is_roomy = |fit| peak(fit) as f64 <= COMFORT * limit as f64;
        let with =
            |recomputed| self.micro_batches.iter().map(move |&micro| Fit { micro, recomputed });
        let (least, most) =
            if self.may_recompute { (0, self.run.model.layers) } else { (own, own) };

        let mut roomy: Vec<_> = with(least).filter(|&fit| is_roomy(fit)).collect();
        if roomy.is_empty() {
            let fewest = |fit: Fit| {
                let (mut too_few, mut enough) = (least, most);
                while too_few + 1 < enough {
                    let recomputed = too_few.midpoint(enough);
                    let bound = if is_roomy(Fit { recomputed, ..fit }) {
                        &mut enough
                    } else {
                        &mut too_few
                    };
                    *bound = recomputed;
                }
                Fit { recomputed: enough, ..fit }
            };
            roomy = with(most).filter(|&fit| is_roomy(fit)).map(fewest).collect();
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
            let worth = if fit.recomputed > 0 { peak / WORTH_RECOMPUTING } else { 0 };
            (peak > limit, peak + worth)
        };
        Ok(choices.into_iter().min_by_key(burden).expect("there is a micro batch"))
    }

    fn peak(&self, Fit { micro, recomputed }: Fit, state: &State) -> u64 {
        let own = self.run;
        let run = Run {
            batch: Batch { micro, accumulation: own.batch.global() / micro, ..own.batch },
            recompute_layers: own.recompute_layers.or(Some(1)).filter(|_| recomputed > 0),
            spared_layers: own.model.layers - recomputed,
            ..own.clone()
        };
        Plan::with_state(&run, state, self.vocab, self.device).memory.total()
    }

    /// A layer's forward pass is a third of its work.
    fn time(&self, Fit { micro, recomputed }: Fit) -> f64 {
        self.tokens(micro) as f64 * (3.0 + recomputed as f64 / self.run.model.layers as f64)
    }

    /// What a step's passes cost. A larger micro batch has fewer passes, but pads more samples to its longest.
    fn tokens(&self, micro: usize) -> usize {
        let pass = if self.device.uses_host_memory() { PASS_ON_HOST } else { PASS_ON_GPU };
        let Batch { seq_length, .. } = self.run.batch;
        let sequences = micro * self.run.sequences_per_sample();
        let of_batch = |batch: &[usize]| pass + batch.len() * batch.iter().max().unwrap_or(&0);
        match self.lengths {
            [] => self.run.batch.global() / micro * (pass + sequences * seq_length),
            lengths => lengths.chunks(sequences).map(of_batch).sum(),
        }
    }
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
