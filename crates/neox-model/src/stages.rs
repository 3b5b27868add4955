//! The model as a chain of stages, for burn-lowbit's executor.

use burn::module::Module;
use burn::tensor::Tensor;
use burn_lowbit::nn::RandomKey;
use burn_lowbit::optim::GradientSums;
use burn_lowbit::pass::{self, Resident, Task};

use crate::block::Block;
use crate::context::Context;
use crate::ends::{Embeddings, Head};
use crate::positions::Places;
use crate::{GptNeox, TokenBatch};

// A few stages a step are not worth boxing.
#[allow(clippy::large_enum_variant)]
#[derive(Module, Debug)]
enum Stage {
    Embeddings(Embeddings),
    Block(Block),
    Head(Head),
}

impl pass::Stage<2> for Stage {
    type Batch = (TokenBatch, Places, RandomKey);

    fn forward(
        &self,
        input: Option<Tensor<2>>,
        (batch, sequences, noise): &Self::Batch,
    ) -> Tensor<2> {
        let (context, x) =
            (Context::new(sequences, Some(*noise)), || input.expect("it is not first"));
        match self {
            Self::Embeddings(embeddings) => embeddings.forward(&batch.inputs, context),
            Self::Block(block) => block.forward(x(), context, None),
            Self::Head(head) => head.loss(x(), batch).reshape([1, 1]),
        }
    }
}

impl GptNeox {
    /// Carries out the `tasks` of a [`Schedule`](pass::Schedule) of its
    /// [stages](neox_config::Model::stages), and adds the losses and gradients to `sums`. Each micro
    /// batch comes with the key of its dropout masks.
    pub fn run_pass(
        &self,
        tasks: impl IntoIterator<Item = Task>,
        micro_batches: &[(TokenBatch, RandomKey)],
        sums: &mut GradientSums,
    ) {
        let blocks = self.layers.iter().cloned().map(Stage::Block);
        let first = std::iter::once(Stage::Embeddings(self.embeddings()));
        let stages = first.chain(blocks).chain([Stage::Head(self.head())]).collect();
        let batch = |index: usize| {
            let (batch, noise) = &micro_batches[index];
            (batch.clone(), self.sequences_of(batch), *noise)
        };
        pass::run(stages, tasks, batch, sums, &mut Resident);
    }
}
