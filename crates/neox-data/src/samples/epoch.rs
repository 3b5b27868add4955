//! An order that is drawn anew for each epoch, from the seed and the epoch's number alone.

use std::sync::{Arc, Mutex, PoisonError};

use rand_mt::Mt;

use super::shuffle::shuffle;
use super::{Samples, cycle};
use crate::{Result, Sample};

/// Holds one epoch's order, so that neither memory nor the time to start grows with a run.
pub(super) struct PerEpoch<T> {
    seed: u32,
    last: Mutex<Option<(u64, Arc<T>)>>,
}

impl<T> PerEpoch<T> {
    pub(super) fn new(seed: u32) -> Self {
        Self { seed, last: Mutex::new(None) }
    }

    pub(super) fn get(
        &self,
        epoch: u64,
        draw: impl FnOnce(&mut Mt) -> Result<T>,
    ) -> Result<Arc<T>> {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        let order = match last.take().filter(|(held, _)| *held == epoch) {
            Some((_, order)) => order,
            None => {
                let key = [self.seed, epoch as u32, (epoch >> u32::BITS) as u32];
                Arc::new(draw(&mut Mt::new_with_key(key))?)
            }
        };
        Ok(last.insert((epoch, order)).1.clone())
    }
}

/// Epochs over several corpora: each has all of their samples once.
pub(super) struct Union {
    pub sources: Vec<Samples>,
    epoch: PerEpoch<Vec<u32>>,
}

impl Union {
    pub(super) fn new(sources: Vec<Samples>, seed: u32) -> Self {
        Self { sources, epoch: PerEpoch::new(seed) }
    }

    pub(super) fn count(&self) -> u64 {
        self.sources.iter().map(Samples::len).sum()
    }

    /// `index` counts on through the epochs.
    pub(super) fn read(&self, index: u64) -> Result<Sample> {
        let (count, epoch) = (self.count(), index / self.count());
        let order = self.epoch.get(epoch, |generator| {
            let mut order = cycle(count as usize, count as usize)?;
            shuffle(&mut order, generator);
            Ok(order)
        })?;
        let (mut place, mut source) = (u64::from(order[(index % count) as usize]), 0);
        while place >= self.sources[source].len() {
            place -= self.sources[source].len();
            source += 1;
        }
        let source = &self.sources[source];
        source.read(if source.has_epochs() { epoch * source.len() + place } else { place })
    }
}
