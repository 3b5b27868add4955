//! Looks into a model: at all that it holds, and at where its values stop being finite.

use std::cell::OnceCell;

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{Int, Tensor};
use burn_lowbit::nn::{Coded, Linear, RandomKey};
use neox_config::Parameter;

use crate::block::Block;
use crate::context::Context;
use crate::{GptNeox, TokenBatch};

impl GptNeox {
    /// Each matrix that is stored as codes, with its entry in the list of parameters. At its path the
    /// module has only a stand-in.
    pub fn coded_weights(&self) -> impl Iterator<Item = (Parameter, Coded)> {
        let tables = [&self.embed_in].into_iter().chain(&self.embed_positions).map(|it| &it.weight);
        let linears = self.layers.iter().flat_map(|Block { attention, mlp, .. }| {
            [&attention.query_key_value, &attention.dense, &mlp.dense_h_to_4h, &mlp.dense_4h_to_h]
        });
        let head = self.embed_out.iter().map(|it| &it.weight);
        let weights = tables.chain(linears.map(Linear::weight)).chain(head);
        let listed = self.config.parameters(self.vocab).filter(|it| it.shape.len() == 2);
        listed.zip(weights).filter_map(|(parameter, weight)| Some((parameter, weight.codes()?)))
    }

    /// The path and the [relative error](Coded::error_against) of each matrix that was frozen from floats
    /// as this model was built.
    pub fn frozen_errors(&self) -> &[(String, f64)] {
        &self.frozen_errors
    }

    /// The bytes of all its parameters: trained, frozen and coded.
    pub fn weight_bytes(&self) -> usize {
        struct Bytes(usize);
        impl ModuleVisitor for Bytes {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0 += param.shape().num_elements() * param.dtype().size();
            }

            fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
                self.0 += param.shape().num_elements() * param.dtype().size();
            }
        }
        let mut bytes = Bytes(0);
        self.visit(&mut bytes);
        bytes.0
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
            x = block.forward(x, Context { probe: Some(probe), ..context }, None);
            look(&format!("layers.{number}"), &x);
        }
        look("final_layer_norm", &model.final_layer_norm.forward(x.clone()));
        look("embed_out", &model.head().score(x, batch).loss.reshape([1, 1]));
        first.into_inner()
    }
}
