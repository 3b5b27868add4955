//! A run's steps, as a Burn data loader.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderIterator, Progress};
use burn::data::dataset::DatasetError;
use burn::tensor::Device;
use burn_lowbit::Ranks;
use neox_config::{Dpo, Run};
use neox_data::{MicroBatch, MicroBatches};
use neox_model::TokenBatch;
use neox_store::Reference;

use crate::read_ahead::ReadAhead;

pub(crate) type Loader = Arc<dyn DataLoader<Step>>;

/// One replica's share of a step. Replicas take micro batches in turn, and so each has the slice that
/// GPT-NeoX gives its rank.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    /// Counted from 1.
    pub number: u64,
    pub micro_batches: Vec<TokenBatch>,
}

/// The order is a function of the step alone, so resuming is slicing.
#[derive(Clone)]
pub(crate) struct Steps {
    samples: Option<Arc<MicroBatches>>,
    dpo: Option<Dpo>,
    reference: Option<Arc<Reference>>,
    /// On each replica.
    micro_batches: usize,
    replicas: Arc<dyn Ranks>,
    range: Range<usize>,
    device: Device,
}

impl Steps {
    /// The loaders of training, validation and test, each from its samples and its number of steps.
    pub fn of_run(
        run: &Run,
        parts: [(Option<Arc<MicroBatches>>, u64); 3],
        reference: Option<Arc<Reference>>,
        replicas: &Arc<dyn Ranks>,
        device: &Device,
    ) -> [Loader; 3] {
        let micro_batches = run.own_micro_batches();
        parts.map(|(samples, steps)| {
            let (replicas, device, range) = (replicas.clone(), device.clone(), 0..steps as usize);
            let (dpo, reference) = (run.dpo, reference.clone());
            Arc::new(Self { samples, dpo, reference, micro_batches, replicas, range, device })
                as Loader
        })
    }

    fn send(&self, batch: MicroBatch) -> Result<TokenBatch, DatasetError> {
        let MicroBatch { length, tokens, counted, positions } = &batch;
        let sent = TokenBatch::masked(tokens, counted, *length, &self.device).packed(positions);
        let Some(Dpo { beta, .. }) = self.dpo else { return Ok(sent) };
        let reference = match &self.reference {
            Some(reference) => reference.of(&batch).ok_or_else(|| {
                DatasetError::new(io::Error::other(
                    "a pair has changed since the reference scored it",
                ))
            })?,
            None => vec![0.0; counted.len() / length],
        };
        Ok(sent.paired(&reference, beta))
    }
}

impl DataLoader<Step> for Steps {
    fn iter<'a>(&'a self) -> Box<dyn DataLoaderIterator<Step> + 'a> {
        let Self { samples, micro_batches: each, replicas, range, .. } = self.clone();
        let (rank, replicas) = (replicas.rank(), replicas.size());
        let read = move |index| Some(samples.as_ref()?.get((index * replicas + rank) as u64));
        let indices = range.start * each..range.end * each;
        let tokens = ReadAhead::spawn(indices.map_while(read), each.clamp(2, 1024));
        Box::new(Cursor { steps: self, tokens, rest: self.range.clone() })
    }

    fn num_items(&self) -> usize {
        self.range.len()
    }

    fn to_device(&self, device: &Device) -> Loader {
        Arc::new(Self { device: device.clone(), ..self.clone() })
    }

    fn slice(&self, start: usize, end: usize) -> Loader {
        let [start, end] = [start, end].map(|offset| self.range.end.min(self.range.start + offset));
        Arc::new(Self { range: start..end, ..self.clone() })
    }
}

/// Only tokens are read ahead. A tensor that another thread made would be on another GPU stream.
struct Cursor<'a> {
    steps: &'a Steps,
    tokens: io::Result<ReadAhead<neox_data::Result<MicroBatch>>>,
    rest: Range<usize>,
}

impl Iterator for Cursor<'_> {
    type Item = Result<Step, DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        let (number, steps) = (self.rest.next()? as u64 + 1, self.steps);
        let read = match &mut self.tokens {
            Ok(tokens) => tokens
                .take(steps.micro_batches)
                .map(|it| steps.send(it.map_err(DatasetError::new)?))
                .collect(),
            Err(error) => {
                let problem = format!("cannot start a thread to read samples: {error}");
                Err(DatasetError::new(io::Error::other(problem)))
            }
        };
        Some(read.map(|micro_batches| Step { number, micro_batches }))
    }
}

impl DataLoaderIterator<Step> for Cursor<'_> {
    fn progress(&self) -> Progress {
        let items_total = self.steps.num_items();
        let unit = Some("steps".to_owned());
        Progress { items_processed: items_total - self.rest.len(), items_total, unit }
    }
}
