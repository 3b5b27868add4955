//! A step's second pass, which updates the parameters that have gradients.

use std::collections::HashMap;

use burn::module::{Module, Param, ParamId};
use burn::optim::GradientsParams;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::Tensor;
use lowbit_kernels::{Collective, Gate, ParameterState, VectorUpdate, padded};

use super::codes::{CodesById, put_codes, take_codes};
use super::{GradientSums, Lowbit};
use crate::parallel::Buckets;
use crate::parameters::{ParameterMapper, Paths, map_once, replace_value};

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
            true => take_codes(module, |id| gradients.sums.get::<2>(id).is_some()),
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
            self.slots.get_mut(&path).expect("its state came from there").state = Some(state);
            put_back.weights.insert(id, weight);
        }
        put_back.weights.extend(shards.finish());
        (put_codes(map_once(module, &mut put_back), &codes), copied)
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
        let slot = self.optimizer.slots.get_mut(path).filter(|slot| slot.layout.len > 0);
        let (Some(grad), Some(slot)) = (self.sums.remove::<D>(param.id), slot) else {
            return param;
        };
        let lr = self.lr.lr_from_param(param.id, Some(path));
        let step = slot.next_step(lr, self.gradient_factor);
        slot.updates = step.count;
        let id = param.id;
        if let Some(codes) = self.codes.remove(&id) {
            let state = slot
                .state
                .take()
                .unwrap_or_else(|| ParameterState::of_int8(slot.layout, &slot.device));
            self.copied += usize::from(!(codes.is_unshared() && state.is_unshared()));
            slot.device = codes.scales().device();
            let grad = Tensor::from_dispatch(grad.into_dispatch()).to_device(&slot.device);
            let (codes, state) = self.gate.step_in_int8(codes, grad, state, &step);
            slot.state = Some(state);
            self.codes.insert(id, codes);
            return param;
        }
        replace_value(param, |weight| {
            if let Some(shard) = slot.shard {
                self.put_back.shapes.insert(id, slot.shape.clone());
                // The old weight goes now, so that the gathered one can take its room.
                let stand_in = Tensor::empty([1; D], (&weight.device(), weight.dtype()));
                let own = shard.cut(weight);
                let state =
                    slot.state.take().unwrap_or_else(|| ParameterState::new(slot.layout, &own));
                self.copied += usize::from(!state.is_unshared());
                let (own, state) = self.gate.step(own, shard.trim(grad), state, &step);
                slot.state = Some(state);
                self.put_back.weights.extend(self.shards.push(id, padded(own, shard.each)));
                return stand_in;
            }
            let fresh = || ParameterState::new(slot.layout, &weight);
            let state = slot.state.take().unwrap_or_else(fresh);
            self.copied += usize::from(!(weight.can_mut() && state.is_unshared()));
            slot.device = weight.device();
            let grad =
                if grad.device() == slot.device { grad } else { grad.to_device(&slot.device) };
            if D == 1 {
                // The weight must leave the module to be overwritten, so this stands in for it.
                let stand_in = grad.clone();
                self.put_back.shapes.insert(id, slot.shape.clone());
                let [weight, grad] = [weight, grad].map(|tensor| tensor.reshape([slot.layout.len]));
                self.vectors
                    .push(((id, path.to_owned()), VectorUpdate { weight, grad, state, step }));
                return stand_in;
            }
            let (weight, state) = self.gate.step(weight, grad, state, &step);
            slot.state = Some(state);
            weight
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
