//! Micro batches on a device.

use std::io;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderIterator, Progress};
use burn::data::dataset::DatasetError;
use burn::tensor::Device;
use burn_lowbit::Ranks;
use neox_config::Batch;
use neox_data::{MicroBatch, MicroBatches};
use neox_model::TokenBatch;

use crate::read_ahead::ReadAhead;

/// A step's micro batches are read ahead, but at least and at most this many.
const READ_AHEAD: RangeInclusive<usize> = 2..=1024;

/// One replica's micro batches, as a Burn data loader. Replicas take them in turn, and so each has
/// the slice that GPT-NeoX gives its rank. The order is a function of the index alone, so resuming
/// is slicing.
#[derive(Clone)]
pub(crate) struct Batches {
    samples: Option<Arc<MicroBatches>>,
    shape: Batch,
    replicas: Arc<dyn Ranks>,
    range: Range<usize>,
    device: Device,
}

impl Batches {
    /// The micro batches of `steps` steps; none if there are no samples.
    pub fn new(
        samples: Option<Arc<MicroBatches>>,
        shape: Batch,
        steps: u64,
        replicas: &Arc<dyn Ranks>,
        device: &Device,
    ) -> Self {
        let count = if samples.is_some() { steps as usize * shape.accumulation } else { 0 };
        Self {
            samples,
            shape,
            replicas: replicas.clone(),
            range: 0..count / replicas.size(),
            device: device.clone(),
        }
    }

    /// Those of one evaluation: `steps` steps, but no example twice.
    pub fn held_out(
        samples: Option<Arc<MicroBatches>>,
        shape: Batch,
        steps: u64,
        replicas: &Arc<dyn Ranks>,
        device: &Device,
    ) -> Self {
        let examples = samples.as_ref().filter(|batches| batches.samples().has_epochs());
        let steps = examples.map_or(steps, |batches| steps.min(batches.steps_in(1)));
        Self::new(samples, shape, steps, replicas, device)
    }
}

impl DataLoader<TokenBatch> for Batches {
    fn iter<'a>(&'a self) -> Box<dyn DataLoaderIterator<TokenBatch> + 'a> {
        let Self { samples, shape, replicas, range, .. } = self.clone();
        let (rank, replicas) = (replicas.rank(), replicas.size());
        let read = move |index| Some(samples.as_ref()?.get((index * replicas + rank) as u64));
        let depth = (shape.accumulation / replicas).clamp(*READ_AHEAD.start(), *READ_AHEAD.end());
        let tokens = ReadAhead::spawn(range.map_while(read), depth);
        Box::new(Cursor { batches: self, tokens, rest: self.range.clone() })
    }

    fn num_items(&self) -> usize {
        self.range.len()
    }

    fn to_device(&self, device: &Device) -> Arc<dyn DataLoader<TokenBatch>> {
        Arc::new(Self { device: device.clone(), ..self.clone() })
    }

    fn slice(&self, start: usize, end: usize) -> Arc<dyn DataLoader<TokenBatch>> {
        let [start, end] = [start, end].map(|offset| self.range.end.min(self.range.start + offset));
        Arc::new(Self { range: start..end, ..self.clone() })
    }
}

/// Only tokens are read ahead. A tensor that another thread made would be on another GPU stream.
struct Cursor<'a> {
    batches: &'a Batches,
    tokens: io::Result<ReadAhead<neox_data::Result<MicroBatch>>>,
    rest: Range<usize>,
}

impl Iterator for Cursor<'_> {
    type Item = Result<TokenBatch, DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        let Batches { device, .. } = self.batches;
        self.rest.next()?;
        let tokens = match &mut self.tokens {
            Ok(tokens) => tokens.next()?.map_err(DatasetError::new),
            Err(error) => {
                let problem = format!("cannot start a thread to read samples: {error}");
                Err(DatasetError::new(io::Error::other(problem)))
            }
        };
        Some(tokens.map(|MicroBatch { length, tokens, counted, positions }| {
            TokenBatch::masked(&tokens, &counted, length, device).packed(&positions)
        }))
    }
}

impl DataLoaderIterator<TokenBatch> for Cursor<'_> {
    fn progress(&self) -> Progress {
        let items_total = self.batches.num_items();
        Progress {
            items_processed: items_total - self.rest.len(),
            items_total,
            unit: Some("micro batches".to_owned()),
        }
    }
}
