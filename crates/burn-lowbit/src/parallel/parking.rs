//! Takes matrices out of a module, and brings them back.
//!
//! Each leaves an *anchor* in its place: a tensor of one element, with its id, type and device. The anchor
//! is the leaf that gets the gradient, so a graph outlives the weights that made it.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId, list_param_ids};
use burn::tensor::{Device, Int, Tensor, TensorData};
use lowbit_kernels::{BLOCK_SIZE, Flat};
use lowbit_spec::{Split, WeightFormat};

use super::shelf::filled;
use super::{Arriving, Deposit, Parallel, Parked, Sharding, join_shards};
use crate::parameters::{CODES, replace_value};

impl Parallel {
    /// If it [parks weights](Self::parks_weights), takes the matrices out of `part`, and keeps this
    /// replica's shard of each where [`offload`](Self::offload) says. Vectors and small matrices stay.
    ///
    /// [`init_parallel`](crate::LowbitConfig::init_parallel) does this for a whole module. Do it to each
    /// part as you build it, and no process ever holds them all.
    ///
    /// From then on only an [`Executor`](crate::pass::Executor) can run the part. To look at its weights,
    /// [`fetch`](Self::fetch) or [`collect`](Self::collect) them; a clone of it is no copy of them.
    pub fn park<M: Module>(&self, part: M) -> M {
        if !self.parks_weights() {
            return part;
        }
        part.map(&mut Park { parallel: self, drops: false, in_codes: false })
    }

    /// Drops the weights of a `part` that only other ranks of the [`pipeline`](Self::pipeline) run. Every
    /// rank keeps the whole module's structure, and so has the same paths.
    pub fn leave_out<M: Module>(&self, part: M) -> M {
        part.map(&mut Park { parallel: self, drops: true, in_codes: false })
    }

    /// Whether none of `part` has been [left out](Self::leave_out).
    pub fn holds(&self, part: &impl Module) -> bool {
        !list_param_ids(part).into_iter().any(|id| self.depot.is_absent(id))
    }

    /// The shape that a parameter has, or had before it was parked or left out.
    pub fn shape_of<const D: usize>(&self, param: &Param<Tensor<D>>) -> Vec<usize> {
        self.depot.get(param.id).map_or_else(|| param.dims().into(), |it| it.shape)
    }

    /// `part` outside autodiff, with its weights. All replicas must ask together. A parameter that was left
    /// out is one zero.
    pub fn fetch<M: Module>(&self, part: &M) -> M {
        filled(part.valid(), &self.start_fetching(&self.depot.ids_in(part))())
    }

    /// What `read` takes of `part` with its weights, for the first of all processes: joined from the
    /// shards of any `split`, and sent by the stage that holds it. All must ask together.
    pub fn collect<M: Module>(
        &self,
        part: &M,
        split: Option<&Split>,
        read: impl FnOnce(M) -> TensorData,
    ) -> Option<TensorData> {
        let own = self.holds(part).then(|| self.fetch(part));
        if self.replicas.rank() > 0 {
            return None;
        }
        let (own, group) = (own.map(read), &*self.tensor_group);
        let joined = match split.filter(|_| group.size() > 1) {
            Some(split) => own.and_then(|own| join_shards(&own, split, group)),
            None => own,
        };
        (group.rank() == 0).then(|| self.pipeline.relay(joined, false))?
    }

    /// Whether there is nothing to [`collect`](Self::collect): every process has all of `part` in its module.
    pub fn is_at_hand(&self, part: &impl Module, split: Option<&Split>) -> bool {
        let is_split = split.is_some() && self.tensor_group.size() > 1;
        !is_split && self.pipeline.ranks.size() == 1 && self.depot.ids_in(part).is_empty()
    }

    /// The bytes that the parameters of `module` take on their devices between uses: trained, frozen and
    /// coded, in the module or parked.
    pub fn weight_bytes(&self, module: &impl Module) -> usize {
        let mut bytes = Bytes(0);
        module.visit(&mut bytes);
        bytes.0 + self.parked_bytes(self.depot.ids_in(module))
    }

    pub(crate) fn start_fetching(&self, ids: &[ParamId]) -> Arriving {
        let parts = |&id: &ParamId| {
            let Deposit { shape, device, parked } = self.depot.get(id).expect("it is parked");
            ((id, shape), (parked, device))
        };
        let (labels, tensors): (Vec<_>, _) = ids.iter().map(parts).unzip();
        let tensors = Parked::start(tensors, &self.replicas);
        Box::new(|| {
            labels.into_iter().zip(tensors()).map(|((id, shape), it)| (id, (it, shape))).collect()
        })
    }

    pub(crate) fn parked_bytes(&self, ids: impl IntoIterator<Item = ParamId>) -> usize {
        let deposits = ids.into_iter().filter_map(|id| self.depot.get(id));
        deposits.map(|it| it.parked.bytes_on(&it.device)).sum()
    }

    /// Parks a tensor of this `shape`, given all of it or this replica's shard.
    pub(crate) fn deposit(&self, id: ParamId, shape: Vec<usize>, device: &Device, tensor: Flat) {
        let (shard, device) =
            (self.shard(shape.iter().product(), BLOCK_SIZE), device.clone().inner());
        let parked = Parked::new(tensor, shard, &self.offload.weights, &device);
        self.depot.put(id, Deposit { shape, device, parked });
    }
}

struct Park<'a> {
    parallel: &'a Parallel,
    /// Whether it keeps nothing.
    drops: bool,
    in_codes: bool,
}

impl Park<'_> {
    /// Takes a tensor that is to go, and says whether it has. Codes go together, whatever their sizes.
    fn takes(&self, id: ParamId, shape: Vec<usize>, tensor: impl FnOnce() -> Flat) -> bool {
        let Self { parallel, drops, in_codes } = *self;
        if parallel.depot.has(id) {
            return true;
        } else if !(drops
            || in_codes
            || Sharding::is_worth_parking(&shape, parallel.replicas.size()))
        {
            return false;
        }
        let tensor = tensor();
        match drops {
            true => parallel.depot.put_absent(id, shape, tensor.device(), tensor.dtype()),
            false => parallel.deposit(id, shape, &tensor.device(), tensor),
        }
        true
    }
}

impl ModuleMapper for Park<'_> {
    fn enter_module(&mut self, _name: &str, container: &str) {
        self.in_codes |= container == CODES;
    }

    fn exit_module(&mut self, _name: &str, container: &str) {
        self.in_codes &= container != CODES;
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let is_plain = WeightFormat::Master.suits(param.dtype());
        // The row that stands in for codes says how wide they are.
        let is_row = D > 1 && param.dims()[0] == 1;
        if !is_plain || !self.takes(param.id, param.dims().into(), || param.val().into()) || is_row
        {
            return param;
        }
        replace_value(param, |it| Tensor::zeros([1; D], (&it.device(), it.dtype())))
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        match self.takes(param.id, param.dims().into(), || param.val().into()) {
            true => param.map(|it| Tensor::zeros([1; D], (&it.device(), it.dtype()))),
            false => param,
        }
    }
}

struct Bytes(usize);

impl ModuleVisitor for Bytes {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0 += param.shape().num_elements() * param.dtype().size();
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.0 += param.shape().num_elements() * param.dtype().size();
    }
}
