//! Looks into a model: at all that it holds, and at where its values stop being finite.

use std::cell::OnceCell;
use std::rc::Rc;

use burn::tensor::Tensor;
use burn_lowbit::Parallel;
use burn_lowbit::nn::{Linear, RandomKey, Weight};
use burn_lowbit::pass::Executor;
use neox_config::Parameter;

use crate::block::Block;
use crate::{GptNeox, TokenBatch};

impl GptNeox {
    /// Each matrix that is stored as codes, with its entry in the list of parameters. At its path the
    /// module has only a stand-in.
    pub fn coded_weights(&self) -> impl Iterator<Item = (Parameter, &Weight)> {
        let tables = [&self.embed_in].into_iter().chain(&self.embed_positions).map(|it| &it.weight);
        let linears = self.layers.iter().flat_map(|Block { attention, mlp, .. }| {
            [&attention.query_key_value, &attention.dense, &mlp.dense_h_to_4h, &mlp.dense_4h_to_h]
        });
        let head = self.embed_out.iter().map(|it| &it.weight);
        let weights = tables.chain(linears.map(Linear::weight)).chain(head);
        let listed = self.config.parameters(self.vocab).filter(|it| it.shape.len() == 2);
        listed.zip(weights).filter(|(_, weight)| weight.is_int8() || weight.is_nf4())
    }

    /// The path and the [relative error](burn_lowbit::nn::Coded::error_against) of each matrix that was frozen from floats
    /// as this model was built.
    pub fn frozen_errors(&self) -> &[(String, f64)] {
        &self.frozen_errors
    }

    /// The first layer whose output for `batch` is not finite, named as its parameters' paths
    /// begin: `layers.3.mlp`, or `layers.3` for a residual sum. `embed_out` stands for the logits
    /// and the loss. This reads every output back from the device, so it is slow.
    pub fn first_non_finite(
        &self,
        parallel: &Parallel,
        batch: &TokenBatch,
        noise: Option<RandomKey>,
    ) -> Option<String> {
        let found = Rc::new(OnceCell::new());
        let first = Rc::clone(&found);
        let mut batch = self.micro_batch(batch, noise, &Rc::default());
        batch.probe = Some(Rc::new(move |layer: &str, output: &Tensor<2>| {
            if first.get().is_none() && !output.to_data().iter::<f32>().all(f32::is_finite) {
                first.get_or_init(|| layer.to_owned());
            }
        }));
        Executor::new(parallel).evaluate(&self.stages(), vec![batch]);
        parallel.pipeline.gather(&found.get().cloned()).into_iter().flatten().next()
    }
}
