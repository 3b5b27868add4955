//! What a model holds, beside the float parameters that a visitor sees.

use burn::module::Param;
use burn::tensor::Tensor;
use burn_lowbit::Int8Matrix;
use burn_lowbit::parameters::{ParameterVisitor, visit_parameters};

use crate::GptNeox;
use crate::block::Block;

impl GptNeox {
    /// Each weight that is frozen in INT8, by the path that it has in floats.
    pub fn int8_weights(&self) -> impl Iterator<Item = (String, Int8Matrix)> {
        self.layers.iter().flat_map(|Block { attention, mlp, number, .. }| {
            let linears = [
                &attention.query_key_value,
                &attention.dense,
                &mlp.dense_h_to_4h,
                &mlp.dense_4h_to_h,
            ];
            let matrices = self.config.matrices(*number).zip(linears);
            matrices.filter_map(|(matrix, linear)| Some((matrix.path, linear.int8_weight()?)))
        })
    }

    /// The bytes of all its parameters: trained, frozen and INT8.
    pub fn weight_bytes(&self) -> usize {
        struct Floats(usize);

        impl ParameterVisitor for Floats {
            fn visit<const D: usize>(&mut self, _: &str, param: &Param<Tensor<D>>) {
                self.0 += param.shape().num_elements() * param.dtype().size();
            }
        }

        let mut floats = Floats(0);
        visit_parameters(self, &mut floats);
        let words = self.int8_weights().map(|(_, matrix)| matrix.words().shape().num_elements());
        floats.0 + size_of::<i32>() * words.sum::<usize>()
    }
}
