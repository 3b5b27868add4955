use std::sync::Arc;

use burn::tensor::{Int, Tensor};
use lowbit_kernels::{Operand, Ranks, embedding, linear_map};

/// The ranks that share a model, as in Shoeybi et al.'s Megatron-LM. The default is a process alone.
///
/// Each rank has a shard of the attention heads, of the MLP's inner columns and of the vocabulary.
/// All have the norms and the residual stream, to which a branch's shards are summed. They must take
/// every pass together, on the same tokens.
#[derive(Clone, Debug, Default)]
pub struct TensorGroup(pub(crate) Option<Arc<dyn Ranks>>);

impl TensorGroup {
    /// The group of these `ranks`.
    pub fn new(ranks: &Arc<dyn Ranks>) -> Self {
        Self((ranks.size() > 1).then(|| ranks.clone()))
    }

    /// How many ranks it has.
    pub fn size(&self) -> usize {
        self.0.as_ref().map_or(1, |ranks| ranks.size())
    }

    pub(crate) fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, |ranks| ranks.rank())
    }

    /// `x` as the input of a sharded branch. Each rank finds a term of its gradient.
    pub(crate) fn enter<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        let Some(ranks) = self.0.clone() else { return x };
        linear_map(x, |x| x, move |grad| ranks.sum(grad))
    }

    /// The output of a sharded branch, from this rank's term of it.
    pub fn leave<const D: usize>(&self, own: Tensor<D>) -> Tensor<D> {
        let Some(ranks) = &self.0 else { return own };
        linear_map(own, |own| ranks.sum(own), |grad| grad)
    }

    /// The bias of a layer whose outputs are summed. One rank adds it, and all learn its gradient.
    pub(crate) fn once(&self, bias: Tensor<1>) -> Tensor<1> {
        let Some(ranks) = &self.0 else { return bias };
        linear_map(
            bias,
            |bias| if ranks.rank() == 0 { bias } else { bias.zeros_like() },
            |grad| grad,
        )
    }

    /// The rows of a table of which this rank has an equal run.
    pub(crate) fn look_up(&self, table: Operand, ids: Tensor<1, Int>) -> Tensor<2> {
        let Some(ranks) = &self.0 else { return embedding(table, ids) };
        let ([rows, width], [tokens]) = (table.dims(), ids.dims());
        let is_foreign = ids.clone().div_scalar(rows as i32).not_equal_elem(ranks.rank() as i32);
        let is_foreign = is_foreign.reshape([tokens, 1]).expand([tokens, width]);
        let own = move |x: Tensor<2>| x.mask_fill(is_foreign.clone(), 0.0);
        // Spread over the table, since one row for all foreign tokens would be summed in turn.
        let found = embedding(table, ids.remainder_scalar(rows as i32));
        self.leave(linear_map(found, own.clone(), own))
    }

    /// `weight`, of which each rank has a run along `axis`.
    pub(crate) fn sharing(&self, weight: Operand, axis: usize) -> Operand {
        self.0.iter().fold(weight, |weight, ranks| weight.split_among(ranks.clone(), axis))
    }

    /// All columns, from this rank's run of them, for work that every rank then does alike.
    pub(crate) fn spread_columns(&self, own: Tensor<2>) -> Tensor<2> {
        let group = self.clone();
        linear_map(own, |own| self.join_columns(own), move |grad| group.cut_columns(grad))
    }

    /// This rank's run of the columns that such work has made.
    pub(crate) fn own_columns(&self, all: Tensor<2>) -> Tensor<2> {
        let group = self.clone();
        linear_map(all, |all| self.cut_columns(all), move |grad| group.join_columns(grad))
    }

    fn cut_columns(&self, all: Tensor<2>) -> Tensor<2> {
        let columns = all.dims()[1] / self.size();
        all.narrow(1, self.rank() * columns, columns)
    }

    /// All columns, from this rank's run of them. Not differentiable.
    pub(crate) fn join_columns(&self, own: Tensor<2>) -> Tensor<2> {
        let Some(ranks) = &self.0 else { return own };
        let [rows, columns] = own.dims();
        let all = ranks.gather(own).reshape([ranks.size(), rows, columns]);
        all.swap_dims(0, 1).reshape([rows, ranks.size() * columns])
    }
}
