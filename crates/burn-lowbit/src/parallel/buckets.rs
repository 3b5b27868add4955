//! Sends tensors a bucket at a time, while the caller makes the next.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use burn::module::ParamId;
use burn::tensor::Tensor;
use lowbit_kernels::{Collective, Pending, Ranks};

use super::Parallel;

/// One travels while another waits its turn. More would only hold memory.
const MOST_UNDER_WAY: usize = 2;

pub(crate) struct Buckets {
    ranks: Arc<dyn Ranks>,
    operation: Collective,
    bucket_len: usize,
    filling: Vec<(ParamId, Tensor<1>)>,
    filled: usize,
    under_way: VecDeque<(Vec<ParamId>, Pending)>,
}

impl fmt::Debug for Buckets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buckets").field("operation", &self.operation).finish_non_exhaustive()
    }
}

impl Buckets {
    /// For `operation` among the replicas.
    pub fn new(Parallel { replicas, bucket_len, .. }: &Parallel, operation: Collective) -> Self {
        let (filling, under_way) = Default::default();
        Self {
            ranks: replicas.clone(),
            operation,
            bucket_len: *bucket_len,
            filling,
            filled: 0,
            under_way,
        }
    }

    /// Adds a tensor, and returns the results that it had to wait for to make room.
    pub fn push(&mut self, id: ParamId, tensor: Tensor<1>) -> Vec<(ParamId, Tensor<1>)> {
        self.filled += tensor.dims()[0];
        self.filling.push((id, tensor));
        if self.filled < self.bucket_len {
            return Vec::new();
        }
        let done = self.wait_until(MOST_UNDER_WAY - 1);
        self.flush();
        done
    }

    /// Sends the bucket that is filling.
    pub fn flush(&mut self) {
        if std::mem::take(&mut self.filled) > 0 {
            let (ids, bucket) = self.filling.drain(..).unzip();
            self.under_way.push_back((ids, self.ranks.start(self.operation, bucket)));
        }
    }

    /// The same, and returns all results but those of the last so many buckets.
    pub fn drain_to(&mut self, left: usize) -> Vec<(ParamId, Tensor<1>)> {
        self.flush();
        self.wait_until(left)
    }

    fn wait_until(&mut self, left: usize) -> Vec<(ParamId, Tensor<1>)> {
        let oldest = self.under_way.drain(..self.under_way.len().saturating_sub(left));
        oldest.flat_map(|(ids, pending)| ids.into_iter().zip(pending())).collect()
    }
}
