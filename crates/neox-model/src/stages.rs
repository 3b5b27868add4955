//! The model as a chain of stages, for burn-lowbit's executor.

use std::cell::RefCell;
use std::rc::Rc;

use burn::module::Module;
use burn::tensor::Tensor;
use burn_lowbit::nn::RandomKey;
use burn_lowbit::pass::{self, Resident, Sink, Task};

use crate::block::Block;
use crate::context::Context;
use crate::ends::{Embeddings, Head, Scored};
use crate::positions::Places;
use crate::{GptNeox, TokenBatch};

/// The embeddings, a block or the head, as a [`Sink`] gets them.
#[derive(Module, Debug)]
pub struct Stage {
    link: Link,
}

// A few stages a step are not worth boxing.
#[allow(clippy::large_enum_variant)]
#[derive(Module, Debug)]
enum Link {
    Embeddings(Embeddings),
    Block(Block),
    Head(Head),
}

/// All that the stages need of a micro batch.
pub struct MicroBatch {
    tokens: TokenBatch,
    sequences: Places,
    noise: RandomKey,
    /// Where the head leaves any.
    rewards: Rc<RefCell<Vec<Tensor<1>>>>,
}

impl pass::Stage<2> for Stage {
    type Batch = MicroBatch;

    fn forward(&self, input: Option<Tensor<2>>, batch: &MicroBatch) -> Tensor<2> {
        let context = Context::new(&batch.sequences, batch.tokens.noise(Some(batch.noise)));
        let x = || input.expect("it is not first");
        match &self.link {
            Link::Embeddings(embeddings) => embeddings.forward(&batch.tokens.inputs, context),
            Link::Block(block) => block.forward(x(), context, None),
            Link::Head(head) => {
                let Scored { loss, rewards } = head.score(x(), &batch.tokens);
                batch.rewards.borrow_mut().extend(rewards);
                loss.reshape([1, 1])
            }
        }
    }
}

impl GptNeox {
    /// Carries out the `tasks` of a [`Schedule`](pass::Schedule) of its
    /// [stages](neox_config::Model::stages), and gives the losses and gradients to `sink`. Each micro
    /// batch comes with the key of its dropout masks. Returns the [rewards](Scored::rewards) of those
    /// that have pairs.
    pub fn run_pass(
        &self,
        tasks: impl IntoIterator<Item = Task>,
        micro_batches: &[(TokenBatch, RandomKey)],
        sink: &mut impl Sink<Stage>,
    ) -> Vec<Tensor<1>> {
        let rewards = Rc::default();
        let batch = |index: usize| self.micro_batch(&micro_batches[index], &rewards);
        pass::run(self.stages(), tasks, batch, sink, &mut Resident);
        rewards.take()
    }

    /// The same for a `sink` that updates the stages, which then hold the only handles to the weights.
    pub fn run_updating_pass(
        self,
        tasks: impl IntoIterator<Item = Task>,
        micro_batches: &[(TokenBatch, RandomKey)],
        sink: &mut impl Sink<Stage>,
    ) -> (Self, Vec<Tensor<1>>) {
        let rewards = Rc::default();
        let mut batches: Vec<_> =
            micro_batches.iter().map(|it| Some(self.micro_batch(it, &rewards))).collect();
        let batch = |index: usize| batches[index].take().expect("each is asked for once");
        let (stages, join) = self.into_stages();
        (join(pass::run(stages, tasks, batch, sink, &mut Resident)), rewards.take())
    }

    fn micro_batch(
        &self,
        (tokens, noise): &(TokenBatch, RandomKey),
        rewards: &Rc<RefCell<Vec<Tensor<1>>>>,
    ) -> MicroBatch {
        let (sequences, rewards) = (self.sequences_of(tokens), Rc::clone(rewards));
        MicroBatch { tokens: tokens.clone(), sequences, noise: *noise, rewards }
    }

    /// They share the model's weights.
    fn stages(&self) -> Vec<Stage> {
        let blocks = self.layers.iter().cloned().map(Link::Block);
        let first = std::iter::once(Link::Embeddings(self.embeddings()));
        first.chain(blocks).chain([Link::Head(self.head())]).map(|link| Stage { link }).collect()
    }

    /// Its stages, and what makes a model of them again.
    fn into_stages(self) -> (Vec<Stage>, impl FnOnce(Vec<Stage>) -> Self) {
        let (stages, has_own_head) = (self.stages(), self.embed_out.is_some());
        let Self { config, rotary, sinusoids, vocab, int8_head, frozen_errors, .. } = self;
        let join = move |stages: Vec<Stage>| {
            let (mut embeddings, mut layers, mut head) = (None, Vec::new(), None);
            for Stage { link } in stages {
                match link {
                    Link::Embeddings(first) => embeddings = Some(first),
                    Link::Block(block) => layers.push(block),
                    Link::Head(last) => head = Some(last),
                }
            }
            let (embeddings, head) = embeddings.zip(head).expect("all stages come back");
            Self {
                embed_in: embeddings.tokens,
                embed_positions: embeddings.positions,
                layers,
                final_layer_norm: head.norm,
                embed_out: has_own_head.then_some(head.projection),
                config,
                rotary,
                sinusoids,
                vocab,
                int8_head,
                frozen_errors,
            }
        };
        (stages, join)
    }
}
