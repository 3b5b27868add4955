//! What `auto` comes to for the micro batch and for activation checkpointing.

use neox_config::{Fit, Fullest, Run};
use neox_data::{MicroBatch, Sample, Samples};
use neox_device::DeviceChoice;
use neox_plan::{Fitter, micro_batches};
use neox_store::{Checkpoint, Error};

use crate::Setup;
use crate::setup::blame;

/// The plan goes by the samples that hold the first so many tokens of a run.
pub(crate) const SURVEYED_TOKENS: u64 = 1 << 22;

/// Where a run must fit.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    /// The rows of its token table.
    pub vocab: usize,
    pub device: DeviceChoice,
    pub bytes: u64,
}

impl Budget {
    /// Makes the choices that `setup` leaves open, by its training `samples` if those are at hand.
    ///
    /// A resumed run keeps its micro batch, which decides how sums round. Recomputing changes no bit,
    /// so there it may go beyond what it has recomputed so far, if it now has less memory.
    pub fn fit(self, setup: &mut Setup, samples: Option<&Samples>) -> Result<(), Error> {
        let Setup { config, run, resume, .. } = &*setup;
        let may_recompute = config.is_auto("checkpoint_activations");
        let mut sizes: Vec<_> = micro_batches(run).collect();
        let so_far = resume.as_ref().map(Checkpoint::description);
        let recomputed = match may_recompute {
            true => {
                so_far.map_or(0, |it| it.recomputed_layers).min(run.model.layers)..=run.model.layers
            }
            false => run.recomputation.layers..=run.recomputation.layers,
        };
        match (config.has_auto_micro_batch(), so_far.map(|it| it.batch.micro)) {
            (false, _) if !may_recompute => return Ok(()),
            (false, _) => sizes = vec![run.batch.micro],
            (true, Some(micro)) if sizes.contains(&micro) => sizes = vec![micro],
            (true, _) => {}
        }
        // Only a run that recomputes knows the size of its groups.
        let most = Fit { micro: run.batch.micro, recomputed: run.model.layers };
        let (mut run, mut lengths) = (config.with_fit(most).run()?, Vec::new());
        if let Some(found) = samples.and_then(|samples| survey(samples, &run)) {
            (lengths, run.data.fullest) = (found.0, Some(found.1));
        }
        run.data.order_bytes = samples.map_or(run.data.order_bytes, Samples::bytes);
        let Self { vocab, device, bytes } = self;
        let (run, lengths, micro_batches) = (&run, &*lengths, &*sizes);
        let fit = Fitter { run, vocab, device, lengths, micro_batches, recomputed }.within(bytes);
        setup.config = config.with_fit(fit.map_err(blame(config, "optimizer"))?);
        setup.run = setup.config.run()?;
        Ok(())
    }
}

/// The lengths of the first samples of examples, and bounds on any batch of them. A bad one is left
/// for its step to report.
fn survey(samples: &Samples, run: &Run) -> Option<(Vec<usize>, Fullest)> {
    samples.has_epochs().then_some(())?;
    let seq_length = run.batch.seq_length;
    let read = samples.len().min(SURVEYED_TOKENS.div_ceil(seq_length as u64));
    let (mut lengths, mut counted_in_sample) = (Vec::new(), 0);
    for index in 0..read {
        for Sample { counted, .. } in samples.sequences(index).ok()? {
            lengths.push(MicroBatch::padded(counted.len(), seq_length));
            counted_in_sample = counted_in_sample.max(counted.iter().filter(|&&it| it).count());
        }
    }
    let length = if read < samples.len() { seq_length } else { *lengths.iter().max()? };
    let counted_in_batch = counted_in_sample * run.batch.global() * run.sequences_per_sample();
    Some((lengths, Fullest { length, counted_in_sample, counted_in_batch }))
}
