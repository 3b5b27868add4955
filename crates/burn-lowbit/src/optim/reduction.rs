//! Takes a step's gradients to where they are applied, while the backward pass goes on: summed over the
//! replicas and the ends of a pipeline, cut into shards, and moved to the host.

use std::collections::{BTreeMap, HashMap, HashSet};

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Shape, Tensor};
use lowbit_kernels::{Collective, accumulate, convert, moved, padded};

use super::slot::Slot;
use crate::parallel::{Buckets, Parallel, Shard, Sharding};

#[derive(Debug)]
pub(super) struct Reduction {
    pub parallel: Parallel,
    block_size: usize,
    /// The parameters that are not sharded, however long they are.
    kept_whole: HashSet<ParamId>,
    /// Those that both ends of the pipeline have.
    tied: HashSet<ParamId>,
    /// Whether those that come back are summed in FP32.
    widens: bool,
    whole: Buckets,
    sharded: Buckets,
    /// Each gradient that has come back: all of it, or this replica's shard.
    done: HashMap<ParamId, Tensor<1>>,
    /// Those of the gradients that were sent whole. One is not its parameter's if that stands in for codes.
    shapes: HashMap<ParamId, Shape>,
}

impl Reduction {
    /// `None` if the gradients are to stay as the backward pass leaves them.
    pub fn new(
        parallel: &Parallel,
        slots: &BTreeMap<String, Slot>,
        block_size: usize,
        widens: bool,
    ) -> Option<Self> {
        let those =
            |is_in: fn(&&Slot) -> bool| slots.values().filter(is_in).map(|it| it.id).collect();
        let ranks = parallel.replicas.size() * parallel.pipeline.ranks.size();
        (ranks > 1 || parallel.offload.updates_on_host()).then(|| Self {
            parallel: parallel.clone(),
            block_size,
            kept_whole: those(|slot| slot.needs_whole_matrix && slot.shard.is_none()),
            tied: those(|slot| slot.holders > 1),
            widens,
            whole: Buckets::new(parallel, Collective::Sum),
            sharded: Buckets::new(parallel, Collective::SumPart),
            done: HashMap::new(),
            shapes: HashMap::new(),
        })
    }

    /// Moves out of `sums` what is due and not `held`: everything if the micro batch `is_last`.
    ///
    /// Where the device has no room for a model, it has none for buckets of many stages either, or for a
    /// tied table's gradient to wait through the whole pass.
    pub fn send(
        &mut self,
        module: &impl Module,
        sums: &mut GradientsParams,
        is_last: bool,
        held: &HashSet<ParamId>,
    ) {
        let on_host = self.parallel.offload.updates_on_host();
        let (is_frugal, nothing) = (on_host || self.parallel.parks_weights(), HashSet::new());
        let (is_last, held) = (is_last || on_host, if is_frugal { &nothing } else { held });
        module.visit(&mut Sender { reduction: self, sums, is_last, held });
        if is_frugal {
            self.drain_to(usize::from(!on_host));
        }
    }

    /// Waits for all that was sent, and moves what is not `held` back to `sums`. A shard has one row there.
    pub fn receive(
        &mut self,
        module: &impl Module,
        sums: &mut GradientsParams,
        held: &HashSet<ParamId>,
    ) {
        self.drain_to(0);
        module.visit(&mut Receiver { done: &mut self.done, shapes: &self.shapes, sums, held });
    }

    /// Completes the `sums` of a rank of a pipeline, once they have been received.
    pub fn join_stages(mut self, module: &impl Module, sums: &mut GradientsParams) {
        if self.parallel.pipeline.ranks.size() > 1 {
            module.visit(&mut Joiner { reduction: &mut self, sums });
        }
    }

    fn drain_to(&mut self, left: usize) {
        self.sharded.flush();
        let results = [self.whole.drain_to(left), self.sharded.drain_to(left)];
        results.into_iter().for_each(|results| self.add(results));
    }

    fn add(&mut self, results: Vec<(ParamId, Tensor<1>)>) {
        for (id, result) in results {
            let site = self.parallel.offload.site(&result.device());
            let sum = match (self.done.remove(&id), moved(result, &site)) {
                (Some(earlier), result) => accumulate(earlier, result),
                (None, result) if self.widens => convert(result, DType::F32),
                (None, result) => result,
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
        let Reduction { parallel, block_size, kept_whole, whole, sharded, shapes, .. } =
            self.reduction;
        let Some(shape) = self.sums.get::<D>(param.id).map(|grad| grad.shape()) else { return };
        let len = shape.num_elements();
        let shard = parallel.shard(len, *block_size).filter(|_| !kept_whole.contains(&param.id));
        let is_due = self.is_last || shard.is_some() && parallel.sharding() >= Sharding::Gradients;
        if is_due && len > 0 && !self.held.contains(&param.id) {
            let grad = self.sums.remove::<D>(param.id).expect("it has a shape").reshape([len]);
            let results = match shard {
                Some(shard) => {
                    sharded.push(param.id, padded(grad, shard.each * parallel.replicas.size()))
                }
                None => {
                    shapes.insert(param.id, shape);
                    whole.push(param.id, grad)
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
            let dims =
                self.shapes.get(&param.id).map_or(Shard::row::<D>(sum.dims()[0]), Shape::dims);
            self.sums.register(param.id, sum.reshape(dims));
        }
    }
}

/// A parameter of another rank gets one zero, so that all ranks judge and count the same list.
struct Joiner<'a> {
    reduction: &'a mut Reduction,
    sums: &'a mut GradientsParams,
}

impl ModuleVisitor for Joiner<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let Reduction { parallel, tied, .. } = self.reduction;
        let device = param.lazy_device().inner();
        let site = parallel.offload.site(&device);
        if parallel.depot.is_absent(param.id) && param.is_require_grad() {
            self.sums.register(param.id, Tensor::<D>::zeros([1; D], (&site, param.dtype())));
        } else if tied.remove(&param.id)
            && let Some(own) = self.sums.remove::<D>(param.id)
        {
            let sum = parallel.pipeline.ends().sum(moved(own, &device));
            self.sums.register(param.id, moved(sum, &site));
        }
    }
}
