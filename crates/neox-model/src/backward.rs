//! The training pass, taken backward a group of blocks at a time.
//!
//! Burn's backward pass holds its graph's lock, so layers cannot be recomputed from inside it.
//! Each group therefore gets a graph of its own. That also lets a group's gradients go into the
//! running sums, and its activations be freed, before the next group starts. Among replicas, they
//! travel while it runs.

use burn::module::Module;
use burn::tensor::Tensor;
use burn_lowbit::GradientSums;
use lowbit_kernels::{RandomKey, backward_from};

use crate::block::Block;
use crate::context::Context;
use crate::{GptNeox, TokenBatch};

/// The parts of a training pass, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pass {
    /// The embeddings and the blocks.
    Forward,
    /// The final norm, the logits and the loss, forward and backward.
    LossHead,
    /// The blocks and the embeddings, with any recomputation.
    Backward,
}

/// A group of blocks that has run forward.
struct Stage<'a> {
    blocks: &'a [Block],
    input: Tensor<2>,
    /// The output with its graph, unless the group is to be recomputed.
    output: Option<Tensor<2>>,
}

/// The same values, as the start of a new graph.
fn leaf(x: Tensor<2>) -> Tensor<2> {
    x.inner().autodiff().require_grad()
}

fn run(blocks: &[Block], input: &Tensor<2>, context: Context) -> Tensor<2> {
    blocks.iter().fold(input.clone(), |x, block| block.forward(x, context, None))
}

impl GptNeox {
    /// Runs one micro batch forward and backward, and adds its loss and gradients to `sums`.
    ///
    /// With `recompute_layers`, only the input of each group of that many blocks is kept, and the
    /// group runs forward a second time when its turn comes. The gradients are the same either
    /// way, bit for bit, dropout included.
    pub fn accumulate_gradients(
        &self,
        batch: &TokenBatch,
        noise: RandomKey,
        recompute_layers: Option<usize>,
        sums: &mut GradientSums,
    ) {
        self.accumulate_gradients_with(batch, noise, recompute_layers, sums, |_| {});
    }

    /// [`accumulate_gradients`](Self::accumulate_gradients), calling `enter` as each part begins.
    pub fn accumulate_gradients_with(
        &self,
        batch: &TokenBatch,
        noise: RandomKey,
        recompute_layers: Option<usize>,
        sums: &mut GradientSums,
        mut enter: impl FnMut(Pass),
    ) {
        enter(Pass::Forward);
        let sequences = self.sequences_of(batch);
        let context = self.context(&sequences, Some(noise));
        let embedded = self.embed(&batch.inputs, context);
        let mut x = leaf(embedded.clone());
        let mut stages = Vec::new();
        for blocks in self.layers.chunks(recompute_layers.unwrap_or(1).max(1)) {
            let output = match recompute_layers {
                None => run(blocks, &x, context),
                Some(_) => blocks
                    .iter()
                    .fold(x.clone().inner(), |x, block| block.valid().forward(x, context, None)),
            };
            let input = std::mem::replace(&mut x, leaf(output.clone()));
            stages.push(Stage {
                blocks,
                input,
                output: recompute_layers.is_none().then_some(output),
            });
        }

        enter(Pass::LossHead);
        let mut gradients = sums.scale_loss(self.head_loss(x.clone(), batch)).backward();
        sums.collect(self, &mut gradients);
        // A tied head has its other gradient yet to come.
        sums.send(&self.embed_out);
        let mut grad = x.grad_remove(&mut gradients).expect("the loss depends on the last block");

        enter(Pass::Backward);
        for Stage { blocks, input, output } in stages.into_iter().rev() {
            let output = output.unwrap_or_else(|| run(blocks, &input, context));
            let mut gradients = backward_from(output, grad);
            for block in blocks {
                sums.collect(block, &mut gradients);
                sums.send(block);
            }
            grad = input.grad_remove(&mut gradients).expect("a block depends on its input");
        }
        // Frozen embeddings leave nothing to differentiate.
        if embedded.is_tracked() {
            sums.collect(self, &mut backward_from(embedded, grad));
        }
        sums.send(self);
    }
}
