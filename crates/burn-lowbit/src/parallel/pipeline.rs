//! The ranks that each run some of a model's stages.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, TensorData};
use lowbit_kernels::{Alone, Ranks};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::assemble;
use super::split::plain;

/// A process's place in a chain of ranks, each of which runs some [stages](crate::pass::Stage) in turn, as
/// in Narayanan et al.'s PipeDream-Flush. The default is a process alone, which runs all.
///
/// Each [leaves out](super::Parallel::leave_out) the stages of the others. Only the first and the last may
/// both have a trained parameter, and every trained parameter must get a gradient in every step.
#[derive(Clone, Debug)]
pub struct Pipeline {
    /// All of them, in the order of their stages.
    pub ranks: Arc<dyn Ranks>,
    /// Those that this one runs.
    pub stages: Range<usize>,
    /// With a neighbour where the earlier of the two is even, with one where it is odd, and the two ends.
    links: [Arc<dyn Ranks>; 3],
}

impl Default for Pipeline {
    fn default() -> Self {
        Self::new(Arc::new(Alone), 0..usize::MAX, |_| Arc::new(Alone))
    }
}

impl Pipeline {
    /// For the one of `ranks` that runs these `stages`. All call this together, and `group` as often: it
    /// returns those of `ranks` that have given it the same label, which is less than their number.
    pub fn new(
        ranks: Arc<dyn Ranks>,
        stages: Range<usize>,
        group: impl FnMut(usize) -> Arc<dyn Ranks>,
    ) -> Self {
        let (rank, last) = (ranks.rank(), ranks.size() - 1);
        let labels = [rank / 2, rank.div_ceil(2), if rank == last { 0 } else { rank }];
        Self { ranks, stages, links: labels.map(group) }
    }

    /// The groups that carry its tensors, in the same order on every rank, to give them another backend.
    pub fn links_mut(&mut self) -> &mut [Arc<dyn Ranks>] {
        &mut self.links
    }

    /// Whether this rank runs the last stage, and so has the losses.
    pub fn is_last(&self) -> bool {
        self.ranks.rank() + 1 == self.ranks.size()
    }

    /// Its stages, of a model that has so `many`.
    pub(crate) fn own(&self, many: usize) -> Range<usize> {
        self.stages.start..self.stages.end.min(many)
    }

    /// This rank with the one before it, and with the one after it.
    pub(crate) fn neighbours(&self) -> [&Arc<dyn Ranks>; 2] {
        [1, 0].map(|side| &self.links[(self.ranks.rank() + side) % 2])
    }

    /// The first and the last rank, if this is one of them.
    pub(crate) fn ends(&self) -> &Arc<dyn Ranks> {
        &self.links[2]
    }

    /// Every rank's `value`.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Vec<T> {
        let all = self.ranks.exchange(serde_json::to_vec(value).expect("it is plain data"));
        all.iter().map(|it| serde_json::from_slice(it).expect("the ranks are in step")).collect()
    }

    /// The data of the first rank that has its `own`, for the first of all or `for_all`.
    pub(crate) fn relay(&self, own: Option<TensorData>, for_all: bool) -> Option<TensorData> {
        let (ranks, rank) = (&*self.ranks, self.ranks.rank());
        if ranks.size() == 1 {
            return own;
        }
        let form: Option<(DType, Vec<usize>)> =
            own.as_ref().map(|it| (it.dtype(), it.shape().to_vec()));
        let mut forms = self.gather(&form).into_iter().enumerate();
        let (holder, (dtype, shape)) = forms.find_map(|(rank, form)| Some((rank, form?)))?;
        let (own, len) = (own.filter(|_| rank == holder), shape.iter().product());
        if holder == 0 && !for_all {
            return own;
        }
        let sent = own.unwrap_or_else(|| TensorData::full_dtype([0], 0, dtype));
        let runs = |rank| Vec::from_iter((rank == holder).then_some(0..len));
        assemble(ranks, &sent, runs, plain(dtype), (for_all || rank == 0).then_some(shape))
    }
}
