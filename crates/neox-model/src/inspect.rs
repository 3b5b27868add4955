//! Looks into a model: at all that it holds, and at where its values stop being finite.

use std::cell::OnceCell;

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use burn_lowbit::Int8Matrix;
use burn_lowbit::nn::RandomKey;
use burn_lowbit::parameters::{ParameterVisitor, visit_parameters};

use crate::block::Block;
use crate::context::Context;
use crate::{GptNeox, TokenBatch};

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

    /// The first layer whose output for `batch` is not finite, named as its parameters' paths
    /// begin: `layers.3.mlp`, or `layers.3` for a residual sum. `embed_out` stands for the logits
    /// and the loss. This reads every output back from the device, so it is slow.
    pub fn first_non_finite(&self, batch: &TokenBatch, noise: Option<RandomKey>) -> Option<String> {
        let (model, first) = (self.valid(), OnceCell::new());
        let look = |layer: &str, output: &Tensor<2>| {
            if first.get().is_none() && !output.to_data().iter::<f32>().all(f32::is_finite) {
                first.get_or_init(|| layer.to_owned());
            }
        };
        let sequences = model.sequences_of(batch);
        let context = Context::new(&sequences, batch.noise(noise));
        let mut x = model.embeddings().forward(&batch.inputs, context);
        look("embed_in", &x);
        for (number, block) in model.layers.iter().enumerate() {
            let probe = &|layer: &str, x: &Tensor<2>| look(&format!("layers.{number}.{layer}"), x);
            x = block.forward(x, Context { probe, ..context }, None);
            look(&format!("layers.{number}"), &x);
        }
        look("final_layer_norm", &model.final_layer_norm.forward(x.clone()));
        look("embed_out", &model.head().score(x, batch).loss.reshape([1, 1]));
        first.into_inner()
    }
}
