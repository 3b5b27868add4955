//! The loss on held-out data.

use burn::module::Module;
use burn::tensor::Tensor;

use super::{Logs, Session, unreadable};
use crate::learner::Loader;
use crate::profile::Phase;
use crate::{Error, Evaluation, Event, Split, Trainer};

impl Session {
    /// A request to stop cuts this short. The run then evaluates when it resumes.
    pub(super) fn evaluate(
        &mut self,
        trainer: &Trainer,
        split: Split,
        data: &Loader,
        at_end: bool,
    ) -> Result<(), Error> {
        let step = self.at.step;
        if data.num_items() == 0 {
            return Ok(());
        }
        let on_record = self.logs.metrics.evaluation(split);
        if let Some(loss) = on_record {
            self.note(format!("the {split} loss at step {step} is on record: {loss:.6}"));
        }
        if self.team.any(on_record.is_some()) {
            return Ok(());
        }
        self.profiler.enter(Phase::Evaluation);
        let loss = self.mean_loss(trainer, data);
        self.bar.set_prefix("");
        self.profiler.leave()?;
        let Some(loss) = loss? else {
            return Ok(());
        };
        let evaluation = Evaluation { step, split, loss, at_end };
        let Logs { metrics, board, .. } = &mut self.logs;
        let logged = metrics.record_evaluation(step, split, loss, self.profiler.take_row());
        let mut board = board.iter_mut();
        self.team.agree(
            logged.and_then(|()| board.try_for_each(|it| it.record_evaluation(&evaluation))),
        )?;
        self.emit(Event::Evaluation(evaluation));
        if at_end && !loss.is_finite() {
            return Err(Error::NonFiniteResult { step, split });
        }
        Ok(())
    }

    fn mean_loss(&self, trainer: &Trainer, data: &Loader) -> Result<Option<f64>, Error> {
        let (model, mut total, mut targets) = (trainer.model.valid(), 0.0, 0.0);
        for (batch, done) in data.iter().zip(0..) {
            if self.is_asked_to_stop() {
                return Ok(None);
            }
            self.bar.set_prefix(format!("eval {done}/{} ", data.num_items()));
            let batch = self.team.agree(batch.map_err(unreadable))?;
            let (loss, counted): (Tensor<1>, _) =
                (model.loss(&batch, None), batch.counted() as f64);
            targets += counted;
            total += counted
                * loss
                    .try_into_scalar::<f64>()
                    .map_err(|error| burn_lowbit::Error::Device(error.to_string()))?;
        }
        let sums = self.team.replicas.sum_numbers(&[total, targets]);
        Ok(Some(sums[0] / sums[1]))
    }
}
