//! What the loop and its observers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn::tensor::{Device, Tensor};
use indicatif::ProgressBar;
use neox_config::Run;
use neox_metrics::{Breakdown, HeldOut, Rewards, Row};
use neox_store::{Position, Saver};

use crate::Error;
use crate::logs::Logs;
use crate::process_groups::ProcessGroups;

/// What a run tells its caller.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "most events are rows, and none is stored")]
pub enum Event {
    /// A line for the user, such as what was resumed or saved.
    Note(String),
    /// A step or an evaluation has ended.
    Row(Row),
    /// The mean time by phase of the steps that were timed since the last such event.
    Breakdown(Breakdown),
}

/// A run from its first step in this process to its last.
pub(crate) struct Session {
    pub run: Run,
    pub groups: ProcessGroups,
    pub device: Device,
    /// The rows of the model's token table.
    pub vocab: usize,
    /// The steps that were done before this process.
    pub first_step: u64,
    pub at: Position,
    /// Whether that of the last step was.
    pub is_loss_finite: bool,
    /// Whether this step is to be its last, though the config has more.
    pub stops_early: bool,
    pub saver: Option<Saver>,
    pub logs: Logs,
    pub stop: Arc<AtomicBool>,
    pub bar: ProgressBar,
    pub listener: Box<dyn FnMut(Event) + Send>,
}

impl Session {
    /// Has the logs carry on after the current step.
    pub fn open_logs(&mut self) -> Result<(), Error> {
        let open = || Logs::open(&self.run, self.vocab, self.at.step);
        let opened = self.groups.agree(self.groups.leads().then(open).transpose())?;
        let notes;
        (self.logs, notes) = opened.unwrap_or_default();
        notes.into_iter().for_each(|note| self.note(note));
        Ok(())
    }

    /// Logs a row, and tells the caller of it.
    pub fn record(&mut self, row: Row) -> Result<(), Error> {
        self.groups.agree(self.logs.record(&row))?;
        self.emit(Event::Row(row));
        Ok(())
    }

    /// The finite loss on `part` at this step, if there is one. Only the leader has it on record.
    pub fn held_out_loss(&self, part: HeldOut) -> Option<f64> {
        self.groups.gather(&self.logs.evaluation(part).filter(|loss| loss.is_finite()))[0]
    }

    /// In a DPO run, the means over all replicas, given the `rewards` of this one's micro batches.
    pub fn mean_rewards(&self, rewards: Vec<Tensor<1>>) -> Result<Option<Rewards>, Error> {
        if self.run.dpo.is_none() {
            return Ok(None);
        }
        let own = match rewards.is_empty() {
            true => Vec::new(),
            false => {
                Tensor::cat(rewards, 0).try_into_vec_as().map_err(burn_lowbit::Error::device)?
            }
        };
        let sums = self.groups.sum_of_heads(&Rewards::sums(&own));
        Ok(Rewards::from_sums([sums[0], sums[1], sums[2]]))
    }

    pub fn exits_at(&self, step: u64) -> bool {
        self.run.steps.exit_interval.is_some_and(|every| step.is_multiple_of(every))
    }

    pub fn is_asked_to_stop(&self) -> bool {
        self.groups.any(self.stop.load(Ordering::Relaxed))
    }

    pub fn note(&mut self, text: String) {
        self.emit(Event::Note(text));
    }

    pub fn emit(&mut self, event: Event) {
        if self.groups.leads() {
            self.bar.suspend(|| (self.listener)(event));
        }
    }
}
