//! Converts a module's parameters to their layouts, and gives the trainable ones their first state.

use std::collections::BTreeMap;

use burn::module::{Module, Param};
use burn::tensor::{DType, Tensor};
use lowbit_kernels::{ParameterState, convert, moved};

use super::codes::{CodesById, put_codes};
use super::slot::Slot;
use crate::Parallel;
use crate::parameters::{ParameterMapper, int8_ids, map_once, replace_value};

/// Parked weights come out one at a time, and go back before the next.
pub(super) fn adopt<M: Module>(
    module: M,
    slots: &mut BTreeMap<String, Slot>,
    parallel: &Parallel,
) -> M {
    let mut adopt = Adopt { slots, parallel, codes: CodesById::new() };
    put_codes(map_once(parallel.park(module), &mut adopt), &adopt.codes)
}

struct Adopt<'a> {
    slots: &'a mut BTreeMap<String, Slot>,
    parallel: &'a Parallel,
    /// Of the weights that it has turned into INT8, unless they are parked.
    codes: CodesById,
}

impl ParameterMapper for Adopt<'_> {
    fn map<const D: usize>(&mut self, path: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (Some(slot), parallel) = (self.slots.get_mut(path), self.parallel) else {
            return param;
        };
        let (id, trainable, layout) = (param.id, param.is_require_grad(), slot.layout);
        let (device, site) = (slot.device.clone(), slot.site(parallel));
        let zeros = |shape: Vec<usize>| Tensor::zeros(shape, (&device, layout.dtype));
        replace_value(param, |value| {
            if layout.len == 0 || !trainable && value.dtype() == layout.dtype {
                return value.cast(layout.dtype);
            }
            let stand_in =
                if slot.is_int8() { slot.shape_in_module() } else { value.dims().into() };
            if parallel.depot.is_absent(id) {
                slot.state = trainable.then(|| slot.absent_state());
                parallel.depot.put_absent(id, slot.shape_in_module(), device.clone(), layout.dtype);
                for id in int8_ids(id).into_iter().filter(|_| slot.is_int8()) {
                    parallel.depot.put_absent(id, Vec::new(), device.clone(), DType::F32);
                }
                return zeros(stand_in);
            }
            let deposit = parallel.depot.take(id);
            let is_parked = deposit.is_some();
            let value = deposit.map_or(value, |it| slot.ready_weight(it, parallel));
            if slot.is_int8() && value.dims()[0] == 1 {
                slot.keep(ParameterState::of_int8(layout, &site), parallel);
                return zeros(stand_in);
            } else if slot.is_int8() {
                let floats = Tensor::from_dispatch(moved(value, &site).into_dispatch());
                let (codes, state) = ParameterState::quantizing(layout, floats);
                slot.keep(state, parallel);
                match parallel.parks_weights() {
                    true => slot.park_codes(codes, parallel),
                    false => drop(self.codes.insert(id, codes.moved_to(&device))),
                }
                return zeros(stand_in);
            }
            if trainable {
                let shard = slot.own_shard().filter(|_| !is_parked);
                let own = shard.iter().fold(value.clone(), |whole, shard| shard.cut(whole));
                slot.keep(ParameterState::new(layout, &moved(own, &site)), parallel);
            }
            let value = convert(value, layout.dtype);
            if !is_parked {
                return value;
            }
            parallel.deposit(id, slot.shape.clone(), &device, value.into());
            zeros(stand_in)
        })
    }
}
