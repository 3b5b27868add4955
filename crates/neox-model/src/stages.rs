//! The model as a chain of stages, for burn-lowbit's executor.

use std::cell::RefCell;
use std::rc::Rc;

use burn::module::Module;
use burn::tensor::Tensor;
use burn_lowbit::nn::RandomKey;
use burn_lowbit::pass::{self, Executor, Sink, Task};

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
    /// `None` turns dropout off.
    noise: Option<RandomKey>,
    /// Where the head leaves what it finds, outside autodiff.
    scores: Scores,
    /// Is shown the output of each layer, with the start of its parameters' paths.
    pub(crate) probe: Option<Probe>,
}

type Scores = Rc<RefCell<Vec<Scored>>>;
type Probe = Rc<dyn Fn(&str, &Tensor<2>)>;

impl pass::Stage<2> for Stage {
    type Batch = MicroBatch;

    fn forward(&self, input: Option<Tensor<2>>, batch: &MicroBatch) -> Tensor<2> {
        let context = Context::new(&batch.sequences, batch.tokens.noise(batch.noise));
        let x = || input.expect("it is not first");
        let ends = Context { probe: batch.probe.as_deref(), ..context };
        match &self.link {
            Link::Embeddings(it) => {
                ends.shown("embed_in", it.forward(&batch.tokens.inputs, context))
            }
            Link::Block(block) => {
                let Some(probe) = ends.probe else { return block.forward(x(), context, None) };
                let path = format!("layers.{}", block.number);
                let probe = &|layer: &str, x: &Tensor<2>| probe(&format!("{path}.{layer}"), x);
                ends.shown(
                    &path,
                    block.forward(x(), Context { probe: Some(probe), ..context }, None),
                )
            }
            Link::Head(head) => {
                let x = x();
                ends.probe
                    .iter()
                    .for_each(|probe| probe("final_layer_norm", &head.norm.forward(x.clone())));
                let Scored { loss, rewards } = head.score(x, &batch.tokens);
                batch.scores.borrow_mut().push(Scored { loss: loss.clone().inner(), rewards });
                ends.shown("embed_out", loss.reshape([1, 1]))
            }
        }
    }
}

impl GptNeox {
    /// Has `executor` carry out the `tasks` of a [`Schedule`](pass::Schedule) of its
    /// [stages](neox_config::Model::stages), and give the losses and gradients to `sink`. Each micro
    /// batch comes with the key of its dropout masks. Returns the [rewards](Scored::rewards) of those
    /// that have pairs, if this rank runs the head.
    pub fn run_pass(
        &self,
        executor: Executor,
        tasks: impl IntoIterator<Item = Task>,
        micro_batches: &[(TokenBatch, RandomKey)],
        sink: &mut impl Sink<Stage>,
    ) -> Vec<Tensor<1>> {
        let scores = Scores::default();
        let batch = |index: usize| {
            let (tokens, noise) = &micro_batches[index];
            self.micro_batch(tokens, Some(*noise), &scores)
        };
        executor.run(self.stages(), tasks, batch, sink);
        rewards(&scores)
    }

    /// The same for a `sink` that updates the stages, which then hold the only handles to the weights.
    pub fn run_updating_pass(
        self,
        executor: Executor,
        tasks: impl IntoIterator<Item = Task>,
        micro_batches: &[(TokenBatch, RandomKey)],
        sink: &mut impl Sink<Stage>,
    ) -> (Self, Vec<Tensor<1>>) {
        let scores = Scores::default();
        let batch =
            |(tokens, noise): &(_, _)| Some(self.micro_batch(tokens, Some(*noise), &scores));
        let mut batches: Vec<_> = micro_batches.iter().map(batch).collect();
        let batch = |index: usize| batches[index].take().expect("each is asked for once");
        let (stages, join) = self.into_stages();
        (join(executor.run(stages, tasks, batch, sink)), rewards(&scores))
    }

    /// The [`score`](Self::score) of each of `batches` with no dropout, wherever `executor` finds the
    /// weights. Only a rank that runs the head gets any.
    pub fn score_all(&self, executor: Executor, batches: &[TokenBatch]) -> Vec<Scored> {
        let scores = Scores::default();
        let batches = batches.iter().map(|it| self.micro_batch(it, None, &scores));
        executor.evaluate(&self.stages(), batches.collect());
        scores.take()
    }

    pub(crate) fn micro_batch(
        &self,
        tokens: &TokenBatch,
        noise: Option<RandomKey>,
        scores: &Scores,
    ) -> MicroBatch {
        let (sequences, scores) = (self.sequences_of(tokens), Rc::clone(scores));
        MicroBatch { tokens: tokens.clone(), sequences, noise, scores, probe: None }
    }

    /// They share the model's weights.
    pub(crate) fn stages(&self) -> Vec<Stage> {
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

fn rewards(scores: &Scores) -> Vec<Tensor<1>> {
    scores.take().into_iter().filter_map(|it| it.rewards).collect()
}
