//! Logs each step, and the figures of each parameter that TensorBoard is asked for.

use neox_metrics::Row;

use super::observer::{Observer, Outcome, Taken};
use super::parameter_figures::parameter_figures;
use crate::learner::Model;
use crate::session::Session;

pub(crate) struct Logging;

impl Observer for Logging {
    fn before_update(&mut self, session: &mut Session, model: &Model) -> Outcome {
        let (Some(wanted), Some(gradients)) = (&session.run.tensorboard, &mut *model.gradients())
        else {
            return Ok(());
        };
        let figures = parameter_figures(wanted, &model.trainer(), gradients)?;
        if figures.is_empty() {
            return Ok(());
        }
        let (step, board) = (session.at.step + 1, session.logs.board.as_mut());
        session.groups.agree(board.map_or(Ok(()), |board| board.write(step, figures)))
    }

    fn after_step(&mut self, session: &mut Session, _: &Model, taken: &Taken) -> Outcome {
        session.record(Row::Step(taken.row.clone()))
    }
}
