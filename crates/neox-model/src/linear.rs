//! A block's linear layer: in floats, with INT8 products, or frozen in INT8 under an adapter.

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use burn_lowbit::{FrozenWeight, Int8, Lora};
use neox_config::Init;

use crate::init::Initializer;
use crate::parts::Parts;

#[derive(Module, Debug)]
pub(crate) struct Linear {
    /// `[outputs, inputs]`. There is either this or `frozen`.
    pub weight: Option<Param<Tensor<2>>>,
    bias: Option<Param<Tensor<1>>>,
    pub frozen: Option<FrozenWeight>,
    pub lora: Option<Lora>,
    #[module(skip)]
    pub int8: Option<Int8>,
}

impl Linear {
    pub fn new(
        [inputs, outputs]: [usize; 2],
        bias: bool,
        init: Init,
        initializer: &mut Initializer,
    ) -> Self {
        Self {
            weight: Some(initializer.matrix(init, outputs, inputs)),
            bias: bias.then(|| initializer.constant(0.0, outputs)),
            frozen: None,
            lora: None,
            int8: None,
        }
    }

    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.forward_mapping_bias(x, |bias| bias)
    }

    /// This rank's part of the output, where each has some of the inputs.
    pub fn forward_part(&self, x: Tensor<2>, parts: &Parts) -> Tensor<2> {
        self.forward_mapping_bias(x, |bias| parts.once(bias))
    }

    pub fn forward_mapping_bias(
        &self,
        x: Tensor<2>,
        map: impl FnOnce(Tensor<1>) -> Tensor<1>,
    ) -> Tensor<2> {
        let bias = self.bias.as_ref().map(Param::val).map(map);
        let base = |x| match (&self.weight, &self.int8) {
            (Some(weight), None) => lowbit_kernels::linear(x, weight.val(), bias),
            (Some(weight), Some(int8)) => int8.forward(weight.id, x, weight.val(), bias),
            (None, _) => self.frozen.as_ref().expect("a layer has a weight").forward(x, bias),
        };
        match &self.lora {
            Some(lora) => lora.forward(x, base),
            None => base(x),
        }
    }
}
