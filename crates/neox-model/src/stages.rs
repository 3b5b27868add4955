//! The model as a chain of stages, for burn-lowbit's executor.

use std::cell::RefCell;
use std::rc::Rc;

use burn::module::Module;
use burn::tensor::Tensor;
use burn_lowbit::nn::RandomKey;
use burn_lowbit::optim::GradientSums;
use burn_lowbit::pass::{self, Resident, Task};

use crate::block::Block;
use crate::context::Context;
use crate::ends::{Embeddings, Head, Scored};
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
    /// The last is where the head leaves any rewards.
    type Batch = (TokenBatch, Places, RandomKey, Rc<RefCell<Vec<Tensor<1>>>>);

    fn forward(
        &self,
        input: Option<Tensor<2>>,
        (batch, sequences, noise, outlet): &Self::Batch,
    ) -> Tensor<2> {
        let (context, x) = (Context::new(sequences, batch.noise(Some(*noise))), || {
            input.expect("it is not first")
        });
        match self {
            Self::Embeddings(embeddings) => embeddings.forward(&batch.inputs, context),
            Self::Block(block) => block.forward(x(), context, None),
            Self::Head(head) => {
                let Scored { loss, rewards } = head.score(x(), batch);
                outlet.borrow_mut().extend(rewards);
                loss.reshape([1, 1])
            }
        }
    }
}

impl GptNeox {
    /// Carries out the `tasks` of a [`Schedule`](pass::Schedule) of its
    /// [stages](neox_config::Model::stages), and adds the losses and gradients to `sums`. Each micro
    /// batch comes with the key of its dropout masks. Returns the [rewards](Scored::rewards) of those
    /// that have pairs.
    pub fn run_pass(
        &self,
        tasks: impl IntoIterator<Item = Task>,
        micro_batches: &[(TokenBatch, RandomKey)],
        sums: &mut GradientSums,
    ) -> Vec<Tensor<1>> {
        let rewards = Rc::default();
        let blocks = self.layers.iter().cloned().map(Stage::Block);
        let first = std::iter::once(Stage::Embeddings(self.embeddings()));
        let stages = first.chain(blocks).chain([Stage::Head(self.head())]).collect();
        let batch = |index: usize| {
            let (batch, noise) = &micro_batches[index];
            (batch.clone(), self.sequences_of(batch), *noise, Rc::clone(&rewards))
        };
        pass::run(stages, tasks, batch, sums, &mut Resident);
        rewards.take()
    }
}
