//! A run's scalars for TensorBoard, under GPT-NeoX's tags.

use std::path::PathBuf;
use std::time::Duration;

use neox_config::{Precision, Run};

use crate::event_file::EventFile;
use crate::upstream_log::flops_per_step;
use crate::{Rewards, Row, StepRow, WriteError};

/// The event file of one process of a run.
pub struct Board {
    folder: PathBuf,
    /// Made with the first scalar, so that a run with nothing left to do leaves no file.
    file: Option<EventFile>,
    first_step: u64,
    samples_per_step: f64,
    tokens_per_sample: f64,
    log_interval: u64,
    flops_per_step: f64,
    has_loss_scale: bool,
    /// The steps since the last `runtime/` figures, and their time.
    interval: (u32, Duration),
}

impl Board {
    /// `None` when the run has no `tensorboard_dir`. `done` steps were taken before this process.
    pub fn new(run: &Run, vocab: usize, done: u64) -> Option<Self> {
        Some(Self {
            folder: run.tensorboard.clone()?.folder,
            file: None,
            first_step: done.saturating_add(1),
            samples_per_step: run.batch.global() as f64,
            tokens_per_sample: (run.sequences_per_sample() * run.batch.seq_length) as f64,
            log_interval: run.steps.log_interval,
            flops_per_step: flops_per_step(run, vocab),
            has_loss_scale: matches!(run.precision, Precision::Fp16(_)),
            interval: Default::default(),
        })
    }

    /// Writes the scalars of a row.
    pub fn record(&mut self, row: &Row) -> Result<(), WriteError> {
        match row {
            Row::Step(row) => self.record_step(row),
            Row::Evaluation(row) => {
                let ((part, _), scalars) = (row.result(), row.named().into_iter());
                self.write(
                    row.step,
                    scalars.map(|(tag, it)| (format!("{part}/{tag}"), it)).collect(),
                )
            }
        }
    }

    fn record_step(&mut self, record: &StepRow) -> Result<(), WriteError> {
        // As in the log line, the rate and the scale are those of the next step.
        let mut scalars =
            vec![("train/lm_loss", record.loss), ("train/learning_rate", record.next_lr)];
        if self.has_loss_scale {
            scalars.push(("train/loss_scale", record.next_loss_scale));
        }
        self.interval = (self.interval.0.saturating_add(1), self.interval.1 + record.elapsed);
        if record.step.is_multiple_of(self.log_interval) {
            let (steps, elapsed) = std::mem::take(&mut self.interval);
            let seconds = elapsed.as_secs_f64() / f64::from(steps);
            let samples_per_second = self.samples_per_step / seconds;
            scalars.extend([
                ("runtime/samples_per_sec", samples_per_second),
                ("runtime/iteration_time", seconds),
                ("runtime/steps_per_sec", 1.0 / seconds),
                ("runtime/tokens_per_sec", samples_per_second * self.tokens_per_sample),
                ("runtime/flops_per_sec_per_gpu", self.flops_per_step / seconds),
            ]);
        }
        let scalars = scalars.into_iter().map(|(tag, value)| (tag.to_owned(), value));
        let rewards = record.rewards.into_iter().flat_map(Rewards::named);
        let rewards = rewards.map(|(tag, value)| (format!("train/{tag}"), value));
        self.write(record.step, scalars.chain(rewards).collect())
    }

    /// Writes its file anew, if that has been moved or removed.
    pub fn put_back(&mut self) -> Result<(), WriteError> {
        self.file.iter_mut().try_for_each(EventFile::put_back).map_err(WriteError::at(&self.folder))
    }

    /// Writes values under their tags.
    pub fn write(&mut self, step: u64, scalars: Vec<(String, f64)>) -> Result<(), WriteError> {
        let folder = &self.folder;
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(
                EventFile::create(folder, self.first_step).map_err(WriteError::at(folder))?,
            ),
        };
        file.scalars(step, scalars).map_err(WriteError::at(folder))
    }
}
