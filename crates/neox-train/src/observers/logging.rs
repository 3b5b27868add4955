//! Logs each step, and the figures of each parameter that TensorBoard is asked for.

use neox_metrics::Row;

use super::{Observer, Outcome, Taken};
use crate::figures::Figures;
use crate::learner::Model;
use crate::loader::Step;
use crate::session::Session;

pub(crate) struct Logging;

impl Observer for Logging {
    fn before_step(&mut self, session: &mut Session, model: &Model, _: &Step) -> Outcome {
        let wanted = session.run.tensorboard.as_ref();
        *model.figures() = wanted.map(|wanted| Figures::new(wanted, &model.trainer()));
        Ok(())
    }

    fn after_step(&mut self, session: &mut Session, model: &Model, taken: &Taken) -> Outcome {
        let figures = model.figures().take().map(|it| it.read(&model.trainer().optimizer));
        if let Some(figures) = figures.transpose()?.filter(|figures| !figures.is_empty()) {
            let (step, board) = (taken.step.number, session.logs.board.as_mut());
            session.groups.agree(board.map_or(Ok(()), |board| board.write(step, figures)))?;
        }
        session.record(Row::Step(taken.row.clone()))
    }
}
