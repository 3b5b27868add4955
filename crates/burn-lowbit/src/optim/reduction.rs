//! Sums a step's gradients over the replicas, while the backward pass goes on.

use std::collections::{HashMap, HashSet};

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Shape, Tensor};
use lowbit_kernels::{Collective, accumulate, padded};

use crate::parallel::{Buckets, Parallel, Sharding};

#[derive(Debug)]
pub(super) struct Reduction {
    sharding: Sharding,
    pub replicas: usize,
    block_size: usize,
    /// The parameters that are not sharded, however long they are.
    kept_whole: HashSet<ParamId>,
    whole: Buckets,
    sharded: Buckets,
    /// Each gradient that has come back: all of it, or this replica's shard.
    done: HashMap<ParamId, Tensor<1>>,
    /// Those of the gradients that were sent whole. One is not its parameter's if that stands in for codes.
    shapes: HashMap<ParamId, Shape>,
}

impl Reduction {
    /// `None` for a replica that is the only one.
    pub fn new(
        parallel: &Parallel,
        block_size: usize,
        kept_whole: impl Iterator<Item = ParamId>,
    ) -> Option<Self> {
        let (sharding, replicas) = (parallel.sharding, parallel.replicas.size());
        let [whole, sharded] = [Collective::Sum, Collective::SumPart]
            .map(|operation| Buckets::new(parallel, operation));
        (replicas > 1).then(|| Self {
            sharding,
            replicas,
            block_size,
            kept_whole: kept_whole.collect(),
            whole,
            sharded,
            done: HashMap::new(),
            shapes: HashMap::new(),
        })
    }

    /// Moves out of `sums` what is due and not `held`: everything if the micro batch `is_last`.
    pub fn send(
        &mut self,
        module: &impl Module,
        sums: &mut GradientsParams,
        is_last: bool,
        held: &HashSet<ParamId>,
    ) {
        module.visit(&mut Sender { reduction: self, sums, is_last, held });
    }

    /// Waits for all that was sent, and moves what is not `held` back to `sums`. A shard has one row there.
    pub fn receive(
        &mut self,
        module: &impl Module,
        sums: &mut GradientsParams,
        held: &HashSet<ParamId>,
    ) {
        self.sharded.flush();
        let results = [self.whole.finish(), self.sharded.finish()];
        results.into_iter().for_each(|results| self.add(results));
        module.visit(&mut Receiver { done: &mut self.done, shapes: &self.shapes, sums, held });
    }

    fn add(&mut self, results: Vec<(ParamId, Tensor<1>)>) {
        for (id, result) in results {
            let sum = match self.done.remove(&id) {
                Some(earlier) => accumulate(earlier, result),
                None => result,
            };
            self.done.insert(id, sum);
        }
    }
}

struct Sender<'a> {
    reduction: &'a mut Reduction,
    sums: &'a mut GradientsParams,
    is_last: bool,
    held: &'a HashSet<ParamId>,
}

impl ModuleVisitor for Sender<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let Reduction {
            sharding, replicas, block_size, kept_whole, whole, sharded, shapes, ..
        } = self.reduction;
        let len = param.shape().num_elements();
        let each = sharding.shard_len(len, *replicas, *block_size);
        let each = each.filter(|_| !kept_whole.contains(&param.id));
        let is_due = self.is_last || each.is_some() && *sharding == Sharding::Gradients;
        if is_due
            && len > 0
            && !self.held.contains(&param.id)
            && let Some(grad) = self.sums.remove::<D>(param.id)
        {
            let results = match each {
                Some(each) => sharded.push(param.id, padded(grad.reshape([len]), each * *replicas)),
                None => {
                    shapes.insert(param.id, grad.shape());
                    whole.push(param.id, grad.reshape([-1]))
                }
            };
            self.reduction.add(results);
        }
    }
}

struct Receiver<'a> {
    done: &'a mut HashMap<ParamId, Tensor<1>>,
    shapes: &'a HashMap<ParamId, Shape>,
    sums: &'a mut GradientsParams,
    held: &'a HashSet<ParamId>,
}

impl ModuleVisitor for Receiver<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !self.held.contains(&param.id)
            && let Some(sum) = self.done.remove(&param.id)
        {
            let (len, mut dims) =
                (sum.dims()[0], self.shapes.get(&param.id).map_or(param.dims(), Shape::dims));
            if len != dims.iter().product::<usize>() {
                dims = std::array::from_fn(|axis| if axis + 1 == D { len } else { 1 });
            }
            self.sums.register(param.id, sum.reshape(dims));
        }
    }
}
