//! The files in which a run keeps its history.

use neox_config::Run;
use neox_metrics::{Board, EvaluationRow, HeldOut, METRICS, PRECISION, Row, Rows, WriteError};

/// By default they go nowhere, as those of any rank but the leader do.
#[derive(Default)]
pub(crate) struct Logs {
    metrics: Option<Rows>,
    /// Those on record for the newest step.
    pub evaluations: Vec<(HeldOut, f64)>,
    pub board: Option<Board>,
    pub precision: Option<Rows>,
}

impl Logs {
    /// Opens them to carry on after `step`. The notes say where later rows went.
    pub fn open(run: &Run, vocab: usize, step: u64) -> Result<(Self, Vec<String>), WriteError> {
        let mut logs = Self { board: Board::new(run, vocab, step), ..Self::default() };
        let mut moved = [None, None];
        if let Some(folder) = &run.log_dir {
            let recall = |line: &[u8]| {
                logs.evaluations.extend(EvaluationRow::finite_in(line).map(|row| row.result()));
            };
            let (rows, later) = Rows::open(folder.join(METRICS), step, recall)?;
            (logs.metrics, moved[0]) = (Some(rows), later);
            // With monitoring now off, the rows of steps that are trained again must still go.
            if run.monitor.is_some() || folder.join(PRECISION).exists() {
                let (rows, later) = Rows::open(folder.join(PRECISION), step, |_| {})?;
                (logs.precision, moved[1]) = (Some(rows), later);
            }
        }
        let moved = moved.iter().flatten().map(|path| path.display());
        let notes = moved.map(|path| format!("moved the metrics after step {step} to {path}"));
        Ok((logs, notes.collect()))
    }

    pub fn record(&mut self, row: &Row) -> Result<(), WriteError> {
        match row {
            Row::Step(_) => self.evaluations.clear(),
            Row::Evaluation(row) => self.evaluations.push(row.result()),
        }
        self.metrics.iter_mut().try_for_each(|rows| rows.append(row))?;
        self.board.iter_mut().try_for_each(|board| board.record(row))
    }

    /// The loss already recorded for `part` at the newest step.
    pub fn evaluation(&self, part: HeldOut) -> Option<f64> {
        self.evaluations.iter().find(|(recorded, _)| *recorded == part).map(|(_, loss)| *loss)
    }

    /// Rows up to a checkpoint's step are never written again, so they must be as durable as it is.
    pub fn sync(&mut self) -> Result<(), WriteError> {
        self.metrics.iter_mut().chain(&mut self.precision).try_for_each(Rows::sync)?;
        self.board.iter_mut().try_for_each(Board::put_back)
    }
}
