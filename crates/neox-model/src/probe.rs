//! Finds where in a forward pass the values stop being finite.

use std::cell::OnceCell;

use burn::module::Module;
use burn::tensor::Tensor;
use burn_lowbit::nn::RandomKey;

use crate::context::Context;
use crate::{GptNeox, TokenBatch};

impl GptNeox {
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
        let context = Context::new(&sequences, noise);
        let mut x = model.embeddings().forward(&batch.inputs, context);
        look("embed_in", &x);
        for (number, block) in model.layers.iter().enumerate() {
            let probe = &|layer: &str, x: &Tensor<2>| look(&format!("layers.{number}.{layer}"), x);
            x = block.forward(x, Context { probe, ..context }, None);
            look(&format!("layers.{number}"), &x);
        }
        look("final_layer_norm", &model.final_layer_norm.forward(x.clone()));
        look("embed_out", &model.head().loss(x, batch).reshape([1, 1]));
        first.into_inner()
    }
}
