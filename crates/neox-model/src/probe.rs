//! Finds where in a forward pass the values stop being finite.

use std::cell::OnceCell;

use burn::module::Module;
use burn::tensor::Tensor;
use lowbit_kernels::RandomKey;

use crate::context::Context;
use crate::{GptNeox, TokenBatch};

/// Remembers the first layer whose output was not finite.
#[derive(Default)]
pub(crate) struct Probe(OnceCell<String>);

impl Probe {
    pub fn look<const D: usize>(&self, layer: &str, output: &Tensor<D>) {
        if self.0.get().is_none() && !output.to_data().iter::<f32>().all(f32::is_finite) {
            self.0.get_or_init(|| layer.to_owned());
        }
    }
}

impl GptNeox {
    /// The first layer whose output for `batch` is not finite, named as its parameters' paths
    /// begin: `layers.3.mlp`, or `layers.3` for a residual sum. `embed_out` stands for the logits
    /// and the loss. This reads every output back from the device, so it is slow.
    pub fn first_non_finite(&self, batch: &TokenBatch, noise: Option<RandomKey>) -> Option<String> {
        let (model, probe) = (self.valid(), Probe::default());
        let sequences = model.sequences_of(batch);
        let context = Context { probe: Some(&probe), ..model.context(&sequences, noise) };
        let mut x = model.embed(&batch.inputs, context);
        probe.look("embed_in", &x);
        for (layer, block) in model.layers.iter().enumerate() {
            x = block.forward(x, context, None);
            probe.look(&format!("layers.{layer}"), &x);
        }
        probe.look("final_layer_norm", &model.final_layer_norm.forward(x.clone()));
        probe.look("embed_out", &model.head_loss(x, batch));
        probe.0.into_inner()
    }
}
