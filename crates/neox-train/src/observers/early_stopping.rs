//! Ends a run whose validation loss has stopped falling.

use neox_metrics::HeldOut;
use neox_store::Lowest;

use super::{Observer, Outcome, Pause};
use crate::learner::Model;
use crate::session::Session;

pub(crate) struct EarlyStopping;

impl Observer for EarlyStopping {
    fn at_pause(&mut self, session: &mut Session, _: &Model, pause: Pause) -> Outcome {
        let (step, steps) = (session.at.step, session.run.steps);
        let Some(patience) = steps.patience.filter(|_| pause.validates) else { return Ok(()) };
        let Some(loss) = session.held_out_loss(HeldOut::Validation) else { return Ok(()) };
        let earlier = session.at.lowest.filter(|lowest| lowest.loss <= loss);
        let lowest = *session.at.lowest.insert(earlier.unwrap_or(Lowest { step, loss }));
        session.stops_early = session.at.stops_early(steps, loss);
        if session.stops_early {
            session.note(format!(
                "stopped early at step {step} of {}: the validation loss has not fallen since step {} \
                 (`early_stopping_patience` is {patience}); to train on, add --set early_stopping_patience=0",
                steps.train, lowest.step,
            ));
        }
        Ok(())
    }
}
