//! A step's second pass, which updates the parameters that have gradients.

use std::collections::HashMap;

use burn::module::{Module, Param, ParamId};
use burn::optim::GradientsParams;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::Tensor;
use lowbit_kernels::{Collective, Gate, ParameterState, VectorUpdate, moved, padded};

use super::codes::{CodesById, put_codes, take_codes};
use super::{GradientSums, Lowbit};
use crate::parallel::Buckets;
use crate::parameters::{ParameterMapper, Paths, int8_ids, map_once, replace_value};

impl Lowbit {
    /// Also returns how many parameters had to be copied. `module` may be a part of the one that
    /// has the `paths`.
    pub(super) fn update<M: Module>(
        &mut self,
        module: M,
        paths: &Paths,
        gradients: &mut GradientSums,
        lr: &ModuleLearningRate,
        gradient_factor: f64,
        gate: &Gate,
    ) -> (M, usize) {
        let (module, codes) = match self.slots.values().any(|slot| slot.is_int8()) {
            true => take_codes(module, |id| self.has_codes_to_update(id, gradients)),
            false => (module, CodesById::new()),
        };
        let mut update = Update {
            codes,
            gradient_factor,
            gate,
            shards: Buckets::new(&self.parallel, Collective::Gather),
            put_back: PutBack::default(),
            optimizer: self,
            paths,
            sums: &mut gradients.sums,
            lr,
            copied: 0,
            vectors: Vec::new(),
        };
        let module = map_once(module, &mut update);
        let Update { copied, codes, vectors, mut shards, mut put_back, .. } = update;
        shards.flush();
        let (owners, vectors): (Vec<_>, _) = vectors.into_iter().unzip();
        for ((id, path), (weight, state)) in owners.into_iter().zip(gate.steps(vectors)) {
            self.slots
                .get_mut(&path)
                .expect("its state came from there")
                .keep(state, &self.parallel);
            put_back.weights.insert(id, weight);
        }
        put_back.weights.extend(shards.drain_to(0));
        (put_codes(map_once(module, &mut put_back), &codes), copied)
    }

    /// Whether the parameter `id` has a gradient, and any codes that it stands in for are in its module.
    pub(super) fn has_codes_to_update(&self, id: ParamId, gradients: &GradientSums) -> bool {
        gradients.sums.get::<2>(id).is_some() && !self.parallel.depot.has(int8_ids(id)[0])
    }
}

struct Update<'a> {
    optimizer: &'a mut Lowbit,
    paths: &'a Paths,
    sums: &'a mut GradientsParams,
    lr: &'a ModuleLearningRate,
    gradient_factor: f64,
    gate: &'a Gate,
    copied: usize,
    /// Of the INT8 weights, which have left the module.
    codes: CodesById,
    /// These wait until all are known, so that they can share launches. Each has its
    /// parameter's id and path.
    vectors: Vec<((ParamId, String), VectorUpdate)>,
    /// Updated shards, on their way to the other replicas.
    shards: Buckets,
    put_back: PutBack,
}

impl ParameterMapper for Update<'_> {
    fn map<const D: usize>(&mut self, path: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let path = self.paths.get(param.id).unwrap_or(path);
        let Lowbit { slots, parallel, .. } = &mut *self.optimizer;
        let slot = slots.get_mut(path).filter(|slot| slot.layout.len > 0);
        let (Some(grad), Some(slot)) = (self.sums.remove::<D>(param.id), slot) else {
            return param;
        };
        let lr = self.lr.lr_from_param(param.id, Some(path));
        let step = slot.next_step(lr, self.gradient_factor);
        slot.updates = step.count;
        let id = param.id;
        if parallel.depot.is_absent(id) {
            return param;
        }
        slot.device = param.lazy_device().inner();
        let (site, grad) = (slot.site(parallel), slot.ready_gradient(grad, parallel));
        let state = slot.state.take().map(|state| slot.ready_state(state, parallel));
        if slot.is_int8() {
            let in_module = self.codes.remove(&id).map(|codes| codes.moved_to(&site));
            let is_parked = in_module.is_none();
            let codes = in_module.unwrap_or_else(|| {
                let parts = int8_ids(id).map(|id| parallel.depot.take(id).expect("it has codes"));
                slot.ready_codes(parts, parallel)
            });
            let state = state.unwrap_or_else(|| ParameterState::of_int8(slot.layout, &site));
            self.copied += usize::from(!(codes.is_unshared() && state.is_unshared()));
            let grad = Tensor::from_dispatch(grad.into_dispatch());
            let (codes, state) = self.gate.step_in_int8(codes, grad, state, &step);
            slot.keep(state, parallel);
            match is_parked {
                true => slot.park_codes(codes, parallel),
                false => drop(self.codes.insert(id, codes.moved_to(&slot.device))),
            }
            return param;
        }
        let layout = slot.layout;
        let state_for = |weight: &Tensor<D>| {
            let state = state.unwrap_or_else(|| ParameterState::new(layout, weight));
            self.copied += usize::from(!(weight.can_mut() && state.is_unshared()));
            state
        };
        if let Some(deposit) = parallel.depot.take(id) {
            let weight = slot.ready_weight(deposit, parallel);
            let state = state_for(&weight);
            let (weight, state) = self.gate.step(weight, grad, state, &step);
            slot.keep(state, parallel);
            parallel.deposit(id, slot.shape.clone(), &slot.device, weight.into());
            return param;
        }
        replace_value(param, |weight| {
            let (dtype, shard) = (weight.dtype(), slot.own_shard());
            // A shard's old weight goes now, so that the gathered one can take its room.
            let own = moved(shard.iter().fold(weight, |whole, shard| shard.cut(whole)), &site);
            let state = state_for(&own);
            if D == 1 && shard.is_none() && site == slot.device {
                // The weight must leave the module to be overwritten, so this stands in for it.
                let stand_in = grad.clone();
                self.put_back.shapes.insert(id, slot.shape.clone());
                let [weight, grad] = [own, grad].map(|tensor| tensor.reshape([layout.len]));
                self.vectors
                    .push(((id, path.to_owned()), VectorUpdate { weight, grad, state, step }));
                return stand_in;
            }
            let (own, state) = self.gate.step(own, grad, state, &step);
            slot.keep(state, parallel);
            let own = moved(own, &slot.device);
            let Some(shard) = shard else { return own };
            self.put_back.shapes.insert(id, slot.shape.clone());
            self.put_back
                .weights
                .extend(self.shards.push(id, padded(own.reshape([-1]), shard.each)));
            Tensor::empty([1; D], (&slot.device, dtype))
        })
    }
}

/// Gives parameters their weights in place of the stand-ins.
#[derive(Default)]
struct PutBack {
    shapes: HashMap<ParamId, Vec<usize>>,
    /// Flat, and maybe padded.
    weights: HashMap<ParamId, Tensor<1>>,
}

impl ParameterMapper for PutBack {
    fn map<const D: usize>(&mut self, _: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(shape) = self.shapes.get(&param.id) else {
            return param;
        };
        let (dims, len) =
            (std::array::from_fn::<_, D, _>(|axis| shape[axis]), shape.iter().product());
        let weight = self.weights.remove(&param.id).expect("its update has ended");
        let weight = if weight.dims() == [len] { weight } else { weight.narrow(0, 0, len) };
        replace_value(param, |_| weight.reshape(dims))
    }
}
