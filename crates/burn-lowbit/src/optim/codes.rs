//! Takes the codes of trained INT8 weights out of a module, so that they can be overwritten, and puts
//! them back.

use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{Int, Tensor};
use lowbit_kernels::Int8Matrix;

use crate::parameters::{CODES, vacant_codes};

/// By the id of the parameter that stands in for each.
pub(super) type CodesById = HashMap<ParamId, Int8Matrix>;

/// The codes of the weights that are `wanted`, and a module that is of no use until they are [put](put_codes)
/// back.
pub(super) fn take_codes<M: Module>(module: M, wanted: impl Fn(ParamId) -> bool) -> (M, CodesById) {
    let mut taken = CodesById::new();
    let mut exchange = Exchange::new(
        |id| wanted(id).then(vacant_codes),
        |id, columns, words, scales| {
            drop(taken.insert(id, Int8Matrix::from_words(words, scales, columns)))
        },
    );
    let module = module.map(&mut exchange);
    drop(exchange);
    (module, taken)
}

pub(super) fn put_codes<M: Module>(module: M, codes: &CodesById) -> M {
    if codes.is_empty() {
        return module;
    }
    module.map(&mut Exchange::new(|id| codes.get(&id).cloned(), |_, _, _, _| ()))
}

/// A [`Weight`](crate::nn::Weight) shows a mapper its stand-in, and then its words and its scales.
struct Exchange<Give, Take> {
    /// The new codes for a stand-in, if any.
    give: Give,
    /// Gets the old ones.
    take: Take,
    /// The id and the columns of the last float parameter.
    owner: (ParamId, usize),
    in_codes: bool,
    /// The old words and the new scales, between the two.
    halfway: Option<(Tensor<2, Int>, Tensor<1>)>,
}

impl<Give, Take> Exchange<Give, Take>
where
    Give: Fn(ParamId) -> Option<Int8Matrix>,
    Take: FnMut(ParamId, usize, Tensor<2, Int>, Tensor<1>),
{
    fn new(give: Give, take: Take) -> Self {
        Self { give, take, owner: (ParamId::from(0u64), 0), in_codes: false, halfway: None }
    }
}

impl<Give, Take> ModuleMapper for Exchange<Give, Take>
where
    Give: Fn(ParamId) -> Option<Int8Matrix>,
    Take: FnMut(ParamId, usize, Tensor<2, Int>, Tensor<1>),
{
    fn enter_module(&mut self, _name: &str, container: &str) {
        self.in_codes |= container == CODES;
    }

    fn exit_module(&mut self, _name: &str, container: &str) {
        self.in_codes &= container != CODES;
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        let Some(new) = self.in_codes.then(|| (self.give)(self.owner.0)).flatten() else {
            return param;
        };
        let (words, scales) = new.into_words_and_scales();
        self.halfway = Some((Tensor::from_dispatch(param.val().into_dispatch()), scales));
        Param::initialized(param.id, Tensor::from_dispatch(words.into_dispatch()))
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if !self.in_codes {
            self.owner = (param.id, param.lazy_shape()[D - 1]);
        }
        let Some((words, scales)) = self.halfway.take() else { return param };
        (self.take)(
            self.owner.0,
            self.owner.1,
            words,
            Tensor::from_dispatch(param.val().into_dispatch()),
        );
        Param::initialized(param.id, Tensor::from_dispatch(scales.into_dispatch()))
            .set_require_grad(false)
    }
}
