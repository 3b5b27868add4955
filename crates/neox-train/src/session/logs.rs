//! The files in which a run keeps its history.

use burn_lowbit::StepReport;
use neox_config::Run;

use crate::Error;
use crate::metrics::Metrics;
use crate::precision::PrecisionLog;
use crate::team::Team;
use crate::tensorboard::Board;

pub(crate) struct Logs {
    pub metrics: Metrics,
    pub board: Option<Board>,
    precision: PrecisionLog,
}

impl Logs {
    /// Opens them to carry on after `step`. The notes say where later rows went. Those of any rank
    /// but the leader go nowhere.
    pub fn open(
        run: &Run,
        vocab: usize,
        step: u64,
        team: &Team,
    ) -> Result<(Self, Vec<String>), Error> {
        let silent = Run { log_dir: None, tensorboard: None, ..run.clone() };
        team.agree(Self::open_own(if team.leads() { run } else { &silent }, vocab, step))
    }

    fn open_own(run: &Run, vocab: usize, step: u64) -> Result<(Self, Vec<String>), Error> {
        let (metrics, superseded) = match &run.log_dir {
            Some(folder) => Metrics::open(folder, step)?,
            None => (Metrics::discard(), None),
        };
        let (precision, readings) = PrecisionLog::open(run, step)?;
        let notes = superseded
            .into_iter()
            .chain(readings)
            .map(|path| format!("moved the metrics after step {step} to {}", path.display()));
        Ok((Self { metrics, board: Board::new(run, vocab, step), precision }, notes.collect()))
    }

    /// Writes what the monitor found in a step, and returns its warnings.
    pub fn record_precision(
        &mut self,
        run: &Run,
        step: u64,
        report: &StepReport,
    ) -> Result<Vec<String>, Error> {
        if let Some((board, reading)) = self.board.as_mut().zip(report.reading.as_ref()) {
            board.record_precision(step, reading)?;
        }
        self.precision.record(run, step, report)
    }

    /// Rows up to a checkpoint's step are never written again, so they must be as durable as it is.
    /// A file that has been moved or removed is first put back, whole.
    pub fn sync(&mut self) -> Result<(), Error> {
        self.metrics.sync()?;
        self.precision.sync()?;
        self.board.iter_mut().try_for_each(Board::put_back)
    }
}
