//! Updates of a model's many biases and gains. Each is over before a GPU can be told of the next, so
//! those that are alike share a launch. That goes through Fusion by hand: `backend_extension` takes
//! no list of tensors.

use burn::backend::DispatchTensor;
use burn::backend::fusion::custom::{
    CustomOpIr, HandleContainer, OperationFn, OperationIr, StreamId, TensorIr,
};
use burn::backend::fusion::{Fusion, FusionBackend, FusionHandle};
use burn::backend::tensor::FloatTensor;
use burn::tensor::{DType, Device, Int, Tensor};
use lowbit_spec::StateFormat;

use super::cube::vectors::{Member, update_vectors};
use super::layout::Part;
use super::{Gate, Layout, ParameterState, Update, VectorUpdate};
use crate::cube::{CubeBackend, client_of};

type Fused = Fusion<CubeBackend>;
type Handles = HandleContainer<FusionHandle<<CubeBackend as FusionBackend>::FusionRuntime>>;

/// A longer vector fills a GPU on its own, and gains from the other kernel's wide loads.
const LONGEST: usize = 1 << 16;

/// What the vectors of one launch have in common: all of an update but its length and phase.
type Kind = (Device, DType, Update);

impl Gate {
    /// [`step`](Self::step) for each, with the results in their order. Short vectors with FP32 moments
    /// share launches where their device, types, formats and settings are the same.
    pub fn steps(&self, updates: Vec<VectorUpdate>) -> Vec<(Tensor<1>, ParameterState)> {
        let mut done = Vec::new();
        let mut groups: Vec<(Kind, Vec<(usize, VectorUpdate)>)> = Vec::new();
        for (place, update) in updates.into_iter().enumerate() {
            let Some(kind) = kind(&update) else {
                done.push((
                    place,
                    self.step(update.weight, update.grad, update.state, &update.step),
                ));
                continue;
            };
            match groups.iter_mut().find(|(other, _)| *other == kind) {
                Some((_, members)) => members.push((place, update)),
                None => groups.push((kind, vec![(place, update)])),
            }
        }
        for (_, members) in groups {
            let (places, members): (Vec<_>, _) = members.into_iter().unzip();
            done.extend(places.into_iter().zip(run_together(members, self)));
        }
        done.sort_by_key(|&(place, _)| place);
        done.into_iter().map(|(_, result)| result).collect()
    }
}

fn kind(VectorUpdate { weight, grad, state, step }: &VectorUpdate) -> Option<Kind> {
    let (device, update) = (weight.device().inner(), Update::new(weight, grad, state, step));
    let Layout { len, state, .. } = update.layout;
    let common = Update { layout: Layout { len: 0, ..update.layout }, phase: 0, ..update };
    let shares = len <= LONGEST && state == StateFormat::Float32 && client_of(&device).is_some();
    shares.then(|| (device, grad.dtype(), common))
}

fn run_together(updates: Vec<VectorUpdate>, gate: &Gate) -> Vec<(Tensor<1>, ParameterState)> {
    let (mut members, mut states) = (Vec::new(), Vec::new());
    for VectorUpdate { weight, grad, state, step } in updates {
        let update = Update::new(&weight, &grad, &state, &step);
        let mut state = state.into_device(weight.device().inner());
        let parts = Part::ALL.map(|part| state.take(part).map(|tensor| primitive(tensor, part)));
        let [weight, grad] = [weight, grad].map(fused);
        members.push(Member { weight, grad, parts, update });
        states.push(state);
    }
    let mut outputs = register(members, gate.factor.clone().map(fused)).into_iter();
    let mut next = || outputs.next().expect("each tensor that is written comes back");
    let results = states.into_iter().map(|mut state| {
        let (weight, layout) = (Tensor::from_primitive::<Fused>(next()), *state.layout());
        for (part, _) in layout.parts() {
            state.put(part, dispatched(next(), part));
        }
        (weight, state)
    });
    results.collect()
}

fn fused(tensor: Tensor<1>) -> FloatTensor<Fused> {
    tensor.inner().try_into_primitive::<Fused>().expect("a CubeCL tensor")
}

fn primitive(tensor: DispatchTensor, part: Part) -> FloatTensor<Fused> {
    match part.dtype() {
        DType::U8 => Tensor::<1, Int>::from_dispatch(tensor).try_into_primitive::<Fused>().ok(),
        _ => Tensor::<1>::from_dispatch(tensor).try_into_primitive::<Fused>().ok(),
    }
    .expect("state is on its weight's device")
}

fn dispatched(tensor: FloatTensor<Fused>, part: Part) -> DispatchTensor {
    match part.dtype() {
        DType::U8 => Tensor::<1, Int>::from_primitive::<Fused>(tensor).into_dispatch(),
        _ => Tensor::<1>::from_primitive::<Fused>(tensor).into_dispatch(),
    }
}

/// Queues one operation for all, and returns what it writes, in the order of [`Member::written`].
fn register(
    members: Vec<Member<FloatTensor<Fused>>>,
    gate: Option<FloatTensor<Fused>>,
) -> Vec<FloatTensor<Fused>> {
    let client = members[0].weight.client.clone();
    let members: Vec<_> = members.into_iter().map(|member| member.map(|x| x.into_ir())).collect();
    let gate = gate.map(|factor| factor.into_ir());
    let written = || members.iter().flat_map(Member::written);
    let inputs: Vec<_> =
        written().chain(members.iter().map(|member| &member.grad)).chain(&gate).cloned().collect();
    let outputs: Vec<_> = written()
        .map(|input| {
            TensorIr::uninit(client.create_empty_handle(), input.shape.clone(), input.dtype)
        })
        .collect();
    let description = CustomOpIr::new("update_vectors", &inputs, &outputs);
    let operation = OperationFn(move |handles: &mut Handles| {
        // CubeCL has one type of tensor, so the calls for floats serve the bytes too.
        let mut take = |input: TensorIr| handles.get_float_tensor::<CubeBackend>(&input);
        let taken = members.iter().map(|member| member.clone().map(&mut take)).collect();
        let updated = update_vectors(taken, gate.clone().map(take).as_ref());
        for (output, tensor) in outputs.iter().zip(updated.iter().flat_map(Member::written)) {
            handles.register_float_tensor::<CubeBackend>(&output.id, tensor.clone());
        }
        Ok(())
    });
    client.register(StreamId::current(), OperationIr::Custom(description), operation)
}
