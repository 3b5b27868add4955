//! The one pass of a DPO run's starting model over all its pairs.

use std::sync::Arc;

use indicatif::{ProgressBar, ProgressStyle};
use neox_data::{MicroBatch, MicroBatches, counted};
use neox_model::TokenBatch;
use neox_store::Reference;

use crate::session::Session;
use crate::{Error, Trainer};

impl Session {
    /// The log-probabilities that the model of `trainer` gives the answers of `parts`. It takes all, and not only those
    /// of the run's steps, since a run can be made longer when that model is gone. Replicas take batches
    /// in turn. `None` if the run is asked to stop.
    pub fn reference(
        &mut self,
        trainer: &Trainer,
        parts: &[&Arc<MicroBatches>],
    ) -> Result<Option<Reference>, Error> {
        let pairs = parts.iter().map(|part| part.samples().each_example().0).sum();
        self.note(format!(
            "scoring {} with the starting model, which is the reference",
            counted(pairs, "pair")
        ));
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} pairs, {eta} left");
        let bar = if self.groups.leads() { ProgressBar::new(pairs) } else { ProgressBar::hidden() };
        bar.set_style(style.expect("the template is valid"));

        let (replicas, micro) = (&self.groups.replicas, self.run.batch.micro);
        let mut entries = Vec::new();
        for part in parts {
            let (count, mut rest) = part.samples().each_example();
            for _ in (0..count).step_by(micro * replicas.size()) {
                if self.is_asked_to_stop() {
                    return Ok(None);
                }
                let round: Vec<_> = rest.by_ref().take(micro * replicas.size()).collect();
                let taken = round.len() as u64;
                let own =
                    part.batch_of(round.into_iter().skip(micro * replicas.rank()).take(micro));
                let own =
                    self.groups.agree(own.map_err(|error| Error::Sample(error.to_string())))?;
                let scored = self.groups.agree(self.score(trainer, &own))?;
                // The ranks that share a model have the same values.
                let all = self
                    .groups
                    .gather(&scored)
                    .into_iter()
                    .step_by(self.groups.tensor_group.size());
                entries.extend(all.flatten().map(|(digest, bits)| (digest, f32::from_bits(bits))));
                bar.inc(taken);
            }
        }
        Ok(Some(Reference::new(entries)))
    }

    /// Each answer's digest, and the bits of its log-probability, if this rank runs the head.
    fn score(&self, trainer: &Trainer, batch: &MicroBatch) -> Result<Vec<(u64, u32)>, Error> {
        let tokens = TokenBatch::masked(&batch.tokens, &batch.counted, batch.length, &self.device);
        let values: Vec<f32> = trainer
            .model
            .log_probabilities(trainer.executor(), tokens)
            .try_into_vec_as()
            .map_err(burn_lowbit::Error::device)?;
        trainer.optimizer.parallel().offload.check()?;
        if !self.groups.pipeline.is_last() {
            return Ok(Vec::new());
        } else if !values.iter().all(|value| value.is_finite()) {
            return Err(Error::NonFiniteReference { precision: self.run.precision.name() });
        }
        let entries = batch.digests().zip(values);
        Ok(entries.filter_map(|(digest, value)| Some((digest?, value.to_bits()))).collect())
    }
}
