//! A model with its optimizer, and one training step.

use burn::tensor::Device;
use burn_lowbit::{GradientSums, Lowbit, StepReport};
use neox_config::Run;
use neox_hf::Dtype;
use neox_model::{GptNeox, Pass, RandomKey, TokenBatch};

use crate::checkpoint::tensors::file_type;
use crate::plan::size_pages;
use crate::team::Team;
use crate::{Error, Pretrained, optimizer};

/// The random streams under a run's seed.
const INIT: u64 = 0;
const DROPOUT: u64 = 1;

pub(crate) const NOTHING_TO_ADAPT: &str =
    "LoRA needs a trained model to adapt; name one with --from";

/// What a run's weights are loaded from.
#[derive(Clone, Copy)]
pub(crate) enum Weights<'a> {
    /// A model to fine-tune.
    Base(&'a Pretrained),
    /// One of its own checkpoints.
    Own(&'a Pretrained),
}

/// A model and its optimizer, set up as a run describes.
#[derive(Debug)]
pub struct Trainer {
    /// The model, in the run's precision.
    pub model: GptNeox,
    /// Its moments, its loss scale, and the digits that its weights lack.
    pub optimizer: Lowbit,
    dropout: RandomKey,
    pub(crate) recompute_layers: Option<usize>,
}

impl Trainer {
    /// A freshly initialised model with `vocab` rows in its token table, for a process alone.
    pub fn new(run: &Run, vocab: usize, device: &Device) -> Result<Self, Error> {
        Self::fresh(run, vocab, &Team::alone(), device)
    }

    pub(crate) fn fresh(
        run: &Run,
        vocab: usize,
        team: &Team,
        device: &Device,
    ) -> Result<Self, Error> {
        if run.frozen.is_some() {
            return Err(Error::input("`quantization.lora.rank`", NOTHING_TO_ADAPT));
        }
        size_pages(run, vocab, device)?;
        let key = RandomKey::new(run.seed.into()).child(INIT);
        let model = GptNeox::new(&run.model, vocab, key, &device.clone().autodiff());
        Self::with_new_optimizer(run, model.split_among(&team.parts), team)
    }

    /// The weights of `source`, which has the shape of the run's model, and a new optimizer.
    pub(crate) fn load(
        run: &Run,
        source: Weights,
        team: &Team,
        device: &Device,
    ) -> Result<Self, Error> {
        let (Weights::Base(model) | Weights::Own(model)) = source;
        size_pages(run, model.vocab(), device)?;
        Self::load_again(run, source, team, device)
    }

    /// The same on a device whose pool has served this run before.
    pub(crate) fn load_again(
        run: &Run,
        source: Weights,
        team: &Team,
        device: &Device,
    ) -> Result<Self, Error> {
        let (source, fresh) = match source {
            Weights::Base(model) => (model, Some(RandomKey::new(run.seed.into()).child(INIT))),
            Weights::Own(model) => (model, None),
        };
        let wanted = file_type(optimizer::config(run).precision.dtype());
        let device = device.clone().autodiff();
        let model = match &run.frozen {
            Some(frozen) => source.load_frozen(&run.model, frozen, fresh, wanted, &device)?,
            None if source.dtype()? == wanted => {
                source.load_as(&run.model, wanted, team, &device)?
            }
            // Any rounding is left to the optimizer, whose master weights keep the other digits.
            None => source.load_as(&run.model, Dtype::F32, team, &device)?,
        };
        Self::with_new_optimizer(run, model, team)
    }

    fn with_new_optimizer(run: &Run, model: GptNeox, team: &Team) -> Result<Self, Error> {
        let int8 = optimizer::int8(run);
        let model = int8.iter().fold(model, GptNeox::with_int8);
        let settings = optimizer::config(run).with_watched_int8(int8);
        let parallel = optimizer::parallel(run, model.vocab(), team);
        let (model, optimizer) = settings
            .init_parallel(model, parallel)
            .map_err(|error| optimizer::explain(run, error))?;
        Ok(Self::from_parts(run, model, optimizer))
    }

    pub(crate) fn from_parts(run: &Run, model: GptNeox, optimizer: Lowbit) -> Self {
        let dropout = RandomKey::new(run.seed.into()).child(DROPOUT);
        Self { model, optimizer, dropout, recompute_layers: run.recompute_layers }
    }

    /// The gradients of step number `step`, which keys the dropout masks.
    pub fn gradients(&self, step: u64, micro_batches: &[TokenBatch]) -> GradientSums {
        self.gradients_with(step, micro_batches, |_| {})
    }

    /// The same, calling `enter` as each part of each micro batch's pass begins.
    pub fn gradients_with(
        &self,
        step: u64,
        micro_batches: &[TokenBatch],
        mut enter: impl FnMut(Pass),
    ) -> GradientSums {
        let mut sums = self.empty_sums(micro_batches);
        for (batch, index) in self.numbered(micro_batches) {
            let (noise, recompute) = (self.noise(step, index), self.recompute_layers);
            self.model.accumulate_gradients_with(batch, noise, recompute, &mut sums, &mut enter);
        }
        sums
    }

    /// Sums in which every counted token of the step weighs the same, on any replica.
    pub(crate) fn empty_sums(&self, micro_batches: &[TokenBatch]) -> GradientSums {
        let counts: Vec<_> = micro_batches.iter().map(TokenBatch::counted).collect();
        self.optimizer.begin_weighted_step(&counts)
    }

    /// Its micro batches with their places in the step. Replicas take those in turn.
    pub(crate) fn numbered<'a>(
        &self,
        own: &'a [TokenBatch],
    ) -> impl Iterator<Item = (&'a TokenBatch, u64)> + use<'a> {
        let replicas = &self.optimizer.parallel().replicas;
        own.iter().zip((replicas.rank() as u64..).step_by(replicas.size()))
    }

    /// What draws the dropout masks of a step's micro batch.
    pub(crate) fn noise(&self, step: u64, micro_batch: u64) -> RandomKey {
        self.dropout.child(step).child(micro_batch)
    }

    /// Applies the gradients in place, or skips the step if they overflowed.
    pub fn update(mut self, lr: f64, gradients: GradientSums) -> Result<(Self, StepReport), Error> {
        let report;
        (self.model, report) =
            self.optimizer.step(lr, self.model, gradients).map_err(|failed| failed.error)?;
        Ok((self, report))
    }
}
