//! An order that is drawn anew for each epoch, from the seed and the epoch's number alone.

use std::sync::{Arc, Mutex, PoisonError};

use rand_mt::Mt;

use super::shuffle::permutation;
use crate::Result;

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
    /// The samples that each has.
    lengths: Vec<u64>,
    epoch: PerEpoch<Vec<u32>>,
}

impl Union {
    pub(super) fn new(lengths: Vec<u64>, seed: u32) -> Self {
        Self { lengths, epoch: PerEpoch::new(seed) }
    }

    pub(super) fn count(&self) -> u64 {
        self.lengths.iter().sum()
    }

    /// The epoch of sample `index`, its source, and its place in an epoch of that.
    pub(super) fn locate(&self, index: u64) -> Result<(u64, usize, u64)> {
        let (count, epoch) = (self.count(), index / self.count());
        let order = self.epoch.get(epoch, |generator| permutation(count as usize, generator))?;
        let (mut place, mut source) = (u64::from(order[(index % count) as usize]), 0);
        while place >= self.lengths[source] {
            place -= self.lengths[source];
            source += 1;
        }
        Ok((epoch, source, place))
    }
}
