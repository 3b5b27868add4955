//! A run's scalars for TensorBoard, under GPT-NeoX's tags.

mod file;
mod parameters;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use burn_lowbit::{Reading, TensorReading};
use neox_config::{Batch, Precision, Run};

use crate::log::flops_per_step;
use crate::{Error, Evaluation, Split, StepRecord};
use file::EventFile;
pub(crate) use parameters::parameter_figures;

pub(crate) struct Board {
    folder: PathBuf,
    /// Made with the first scalar, so that a run with nothing left to do leaves no file.
    file: Option<EventFile>,
    first_step: u64,
    batch: Batch,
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
            batch: run.batch,
            log_interval: run.steps.log_interval,
            flops_per_step: flops_per_step(run, vocab) / run.parallel.ranks() as f64,
            has_loss_scale: matches!(run.precision, Precision::Fp16(_)),
            interval: Default::default(),
        })
    }

    pub fn record_step(&mut self, record: &StepRecord) -> Result<(), Error> {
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
            let samples_per_second = self.batch.global() as f64 / seconds;
            scalars.extend([
                ("runtime/samples_per_sec", samples_per_second),
                ("runtime/iteration_time", seconds),
                ("runtime/steps_per_sec", 1.0 / seconds),
                ("runtime/tokens_per_sec", samples_per_second * self.batch.seq_length as f64),
                ("runtime/flops_per_sec_per_gpu", self.flops_per_step / seconds),
            ]);
        }
        self.write(
            record.step,
            scalars.into_iter().map(|(tag, value)| (tag.to_owned(), value)).collect(),
        )
    }

    /// Takes the worst of each figure over all tensors.
    pub fn record_precision(&mut self, step: u64, reading: &Reading) -> Result<(), Error> {
        let mut worst = BTreeMap::new();
        for (name, value) in reading.tensors.iter().flat_map(TensorReading::figures) {
            let most: &mut f64 = worst.entry(format!("precision/{name}")).or_default();
            *most = most.max(value);
        }
        self.write(step, worst.into_iter().collect())
    }

    pub fn record_evaluation(&mut self, evaluation: &Evaluation) -> Result<(), Error> {
        let Evaluation { step, split, loss, .. } = *evaluation;
        let group = match split {
            Split::Valid => "validation",
            Split::Test => "test",
        };
        self.write(
            step,
            vec![(format!("{group}/lm_loss"), loss), (format!("{group}/lm_loss_ppl"), loss.exp())],
        )
    }

    /// Writes its file anew, if that has been moved or removed.
    pub fn put_back(&mut self) -> Result<(), Error> {
        self.file.iter_mut().try_for_each(EventFile::put_back).map_err(Error::writing(&self.folder))
    }

    pub fn write(&mut self, step: u64, scalars: Vec<(String, f64)>) -> Result<(), Error> {
        let folder = &self.folder;
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(
                EventFile::create(folder, self.first_step).map_err(Error::writing(folder))?,
            ),
        };
        file.scalars(step, scalars).map_err(Error::writing(folder))
    }
}
