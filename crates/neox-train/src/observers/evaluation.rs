//! The loss on held-out data.

use burn::train::InferenceStep;
use neox_metrics::{EvaluationRow, HeldOut, Phase, Rewards, Row};
use neox_model::Scored;

use super::{Observer, Outcome, Pause};
use crate::Error;
use crate::learner::{Losses, Model};
use crate::loader::Loader;
use crate::session::Session;

pub(crate) struct Evaluation {
    pub validation: Loader,
    pub test: Loader,
}

impl Observer for Evaluation {
    fn at_pause(&mut self, session: &mut Session, model: &Model, pause: Pause) -> Outcome {
        if pause.validates {
            evaluate(session, model, HeldOut::Validation, &self.validation, pause.is_last)?;
        }
        if pause.is_last {
            evaluate(session, model, HeldOut::Test, &self.test, true)?;
        }
        Ok(())
    }
}

/// A request to stop cuts this short. The run then evaluates when it resumes.
fn evaluate(
    session: &mut Session,
    model: &Model,
    split: HeldOut,
    data: &Loader,
    at_end: bool,
) -> Outcome {
    let step = session.at.step;
    if data.num_items() == 0 {
        return Ok(());
    }
    let on_record = session.logs.evaluation(split);
    if let Some(loss) = on_record {
        session.note(format!("the {split} loss at step {step} is on record: {loss:.6}"));
    }
    if session.groups.any(on_record.is_some()) {
        return Ok(());
    }
    model.trainer().replay().release();
    model.profiler().enter(Phase::Evaluation);
    let loss = mean_loss(session, model, data);
    session.bar.set_prefix("");
    model.profiler().leave()?;
    let Some((loss, rewards)) = loss? else {
        return Ok(());
    };
    let mut row = EvaluationRow::new(step, split, loss);
    (row.rewards, row.phase_ms, row.at_end) = (rewards, model.profiler().take_row(), at_end);
    session.record(Row::Evaluation(row))?;
    if at_end && !loss.is_finite() { Err(Error::NonFiniteResult { step, split }) } else { Ok(()) }
}

fn mean_loss(
    session: &Session,
    model: &Model,
    data: &Loader,
) -> Result<Option<(f64, Option<Rewards>)>, Error> {
    let (mut total, mut targets, mut all_rewards) = (0.0, 0.0, Vec::new());
    for (step, done) in data.iter().zip(0..) {
        if session.is_asked_to_stop() {
            return Ok(None);
        }
        session.bar.set_prefix(format!("eval {done}/{} ", data.num_items()));
        let step = session.groups.agree(step.map_err(|error| Error::Sample(error.to_string())))?;
        let Losses(losses) = model.step(step);
        model.trainer().optimizer.parallel().offload.check()?;
        for (Scored { loss, rewards }, counted) in losses {
            all_rewards.extend(rewards);
            targets += counted as f64;
            total += counted as f64
                * loss.try_into_scalar::<f64>().map_err(burn_lowbit::Error::device)?;
        }
    }
    let sums = session.groups.sum_of_heads(&[total, targets]);
    Ok(Some((sums[0] / sums[1], session.mean_rewards(all_rewards)?)))
}
