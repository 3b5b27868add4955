//! The files in which a run keeps its history.

use neox_config::Run;
use neox_metrics::{Board, Metrics, PRECISION, Row, Rows, WriteError};

/// By default they go nowhere, as those of any rank but the leader do.
#[derive(Default)]
pub(crate) struct Logs {
    pub metrics: Metrics,
    pub board: Option<Board>,
    pub precision: Option<Rows>,
}

impl Logs {
    /// Opens them to carry on after `step`. The notes say where later rows went.
    pub fn open(run: &Run, vocab: usize, step: u64) -> Result<(Self, Vec<String>), WriteError> {
        let mut logs = Self { board: Board::new(run, vocab, step), ..Self::default() };
        let mut moved = [None, None];
        if let Some(folder) = &run.log_dir {
            (logs.metrics, moved[0]) = Metrics::open(folder, step)?;
            // With monitoring now off, the rows of steps that are trained again must still go.
            if run.monitor.is_some() || folder.join(PRECISION).exists() {
                let (rows, readings) = Rows::open(folder.join(PRECISION), step, |_| {})?;
                (logs.precision, moved[1]) = (Some(rows), readings);
            }
        }
        let moved = moved.iter().flatten().map(|path| path.display());
        Ok((
            logs,
            moved.map(|path| format!("moved the metrics after step {step} to {path}")).collect(),
        ))
    }

    pub fn record(&mut self, row: &Row) -> Result<(), WriteError> {
        self.metrics.record(row)?;
        self.board.iter_mut().try_for_each(|board| board.record(row))
    }

    /// Rows up to a checkpoint's step are never written again, so they must be as durable as it is.
    pub fn sync(&mut self) -> Result<(), WriteError> {
        self.metrics.sync()?;
        self.precision.iter_mut().try_for_each(Rows::sync)?;
        self.board.iter_mut().try_for_each(Board::put_back)
    }
}
