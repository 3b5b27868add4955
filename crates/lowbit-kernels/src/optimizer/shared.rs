//! Updates of a model's many biases and gains. Each is over before a GPU can be told of the next, so
//! those that are alike share a launch.

use burn::tensor::{DType, Device, Tensor};
use lowbit_spec::StateFormat;

use super::cube::vectors::update_vectors;
use super::{Gate, Layout, Member, ParameterState, Update, VectorUpdate};
use crate::cube::client_of;

/// A longer vector fills a GPU on its own, and gains from the other kernel's wide loads.
const LONGEST: usize = 1 << 16;

/// What the vectors of one launch have in common: all of an update but its length and phase.
type Kind = (Device, DType, Update);

impl Gate {
    /// [`step`](Self::step) for each, with the results in their order. Short vectors with FP32 moments
    /// share launches where their device, types, formats and settings are the same.
    pub fn steps(&self, updates: Vec<VectorUpdate>) -> Vec<(Tensor<1>, ParameterState)> {
        let mut done = Vec::new();
        let mut groups: Vec<(Kind, Vec<_>)> = Vec::new();
        for (place, VectorUpdate { weight, grad, state, step }) in updates.into_iter().enumerate() {
            let Some(kind) = kind(&weight, &grad, Update::new(&weight, &grad, &state, &step))
            else {
                done.push((place, self.step(weight, grad, state, &step)));
                continue;
            };
            let member = (place, Member::new(weight, grad, state, &step));
            match groups.iter_mut().find(|(other, _)| *other == kind) {
                Some((_, members)) => members.push(member),
                None => groups.push((kind, vec![member])),
            }
        }
        for (_, members) in groups {
            let (places, members): (Vec<_>, _) = members.into_iter().unzip();
            let results = self.queue("update_vectors", members, update_vectors);
            done.extend(places.into_iter().zip(results));
        }
        done.sort_by_key(|&(place, _)| place);
        done.into_iter().map(|(_, result)| result).collect()
    }
}

fn kind(weight: &Tensor<1>, grad: &Tensor<1>, update: Update) -> Option<Kind> {
    let (device, Layout { len, state, .. }) = (weight.device().inner(), update.layout);
    let common = Update { layout: Layout { len: 0, ..update.layout }, phase: 0, ..update };
    let shares = len <= LONGEST && state == StateFormat::Float32 && client_of(&device).is_some();
    shares.then(|| (device, grad.dtype(), common))
}
