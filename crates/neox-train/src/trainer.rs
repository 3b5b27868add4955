//! A model with its optimizer, and one training step.

use std::sync::{Mutex, MutexGuard, PoisonError};

use burn::tensor::{DType, Device, Tensor};
use burn_lowbit::optim::GradientSums;
use burn_lowbit::parallel::{Place, Scratch};
use burn_lowbit::pass::{Executor, Schedule, Task};
use burn_lowbit::{Lowbit, Parallel, StepReport};
use lowbit_kernels::among_workers;
use lowbit_ranks::World;
use neox_config::{Parameter, Run, Update, WeightFormat};
use neox_device::DeviceChoice;
use neox_metrics::Phase;
use neox_model::{GptNeox, GptNeoxConfig, RandomKey, TokenBatch, optimizer};
use neox_plan::Plan;
use neox_setup::NOTHING_TO_ADAPT;
use neox_store::{Pretrained, file_type};

use crate::Error;
use crate::process_groups::ProcessGroups;
use crate::replay::Replay;

/// The random streams under a run's seed.
const INIT: u64 = 0;
const DROPOUT: u64 = 1;

/// Where a run's weights come from.
#[derive(Clone, Copy)]
pub(crate) enum Weights<'a> {
    Random,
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
    pub(crate) dropout: RandomKey,
    pub(crate) device: Device,
    pub(crate) schedule: Schedule,
    pub(crate) update: Update,
    pub(crate) replay: Mutex<Replay>,
}

impl Trainer {
    /// A freshly initialised model with `vocab` rows in its token table, for a process alone.
    pub fn new(run: &Run, vocab: usize, device: &Device) -> Result<Self, Error> {
        size_pages(run, vocab, device)?;
        Self::build(run, vocab, Weights::Random, &ProcessGroups::of(&World::default()), device)
    }

    /// This rank's share of the model, and a new optimizer. All ranks must call this.
    pub(crate) fn build(
        run: &Run,
        vocab: usize,
        weights: Weights,
        groups: &ProcessGroups,
        device: &Device,
    ) -> Result<Self, Error> {
        let (seed, device) = (RandomKey::new(run.seed.into()), &device.clone().autodiff());
        let parameters: Vec<_> = run.model.parameters(vocab).collect();
        let settings = optimizer::config(run, &parameters);
        let is_int8 = |it: &&Parameter| {
            let settled = settings.settings_of(&it.path, &it.shape);
            settled.is_ok_and(|settled| settled.layout.weights == WeightFormat::Int8)
        };
        let config = GptNeoxConfig {
            model: &run.model,
            vocab,
            dtype: optimizer::loading_type(run),
            frozen: run.frozen.as_ref(),
            trained_in_int8: parameters.iter().filter(is_int8).map(|it| it.path.clone()).collect(),
            int8: optimizer::int8(run),
            int8_head: run.int8.as_ref().is_some_and(|int8| int8.head),
            parallel: groups.agree(parallel(run, &parameters, groups))?,
        };
        let load = || match weights {
            Weights::Random if run.frozen.is_some() => {
                Err(refusal("quantization.lora.rank", NOTHING_TO_ADAPT))
            }
            Weights::Random => Ok(config.init(seed.child(INIT), device)),
            Weights::Base(source) | Weights::Own(source) => {
                let own = file_type(optimizer::precision(run).dtype());
                let dtype = if source.dtype()? == own { own } else { file_type(config.dtype) };
                let new_adapters = matches!(weights, Weights::Base(_)).then(|| seed.child(INIT));
                Ok(source.load(&config, new_adapters, dtype, device)?)
            }
        };
        let model = groups.agree(load())?;
        let settings = settings.with_watched_int8(config.int8);
        let (model, optimizer) =
            settings.init_parallel(model, config.parallel).map_err(|error| {
                let burn_lowbit::Error::EmptyGroup { index, .. } = error else {
                    return error.into();
                };
                let mut patterns = run.optimizer.groups.iter().flat_map(|group| &group.patterns);
                let text = patterns.nth_back(settings.groups.len() - 1 - index);
                let problem = format!(
                    "no parameter's path contains {:?}; paths look like `embed_in.weight` and \
                 `layers.0.mlp.dense_h_to_4h.weight`",
                    text.expect("the other groups list their parameters")
                );
                refusal("quantization.groups", &problem)
            })?;
        Ok(Self {
            model,
            optimizer,
            dropout: seed.child(DROPOUT),
            device: device.clone(),
            schedule: neox_plan::schedule(run),
            update: run.optimizer.update,
            replay: Replay::new(run).into(),
        })
    }

    /// The gradients of step number `step`, which keys the dropout masks. `enter` is told of each phase
    /// as it begins.
    pub fn gradients(
        &self,
        step: u64,
        micro_batches: &[TokenBatch],
        enter: impl FnMut(Phase) + Send,
    ) -> GradientSums {
        self.launch_pass(step, micro_batches, enter).0
    }

    /// Those gradients for an update that comes before the next call, and the rewards of any pairs.
    pub(crate) fn pass(
        &self,
        step: u64,
        micro_batches: &[TokenBatch],
        enter: impl FnMut(Phase) + Send,
    ) -> (GradientSums, Vec<Tensor<1>>) {
        let (on, scale) = ((&self.model, &self.device), self.optimizer.scaler().scale());
        let pass = |batches: &[TokenBatch]| self.gradients(step, batches, |_| {});
        let replayed = self.replay().gradients(on, scale, micro_batches, pass);
        replayed.map_or_else(|| self.launch_pass(step, micro_batches, enter), |it| (it, Vec::new()))
    }

    pub(crate) fn replay(&self) -> MutexGuard<'_, Replay> {
        self.replay.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Why its steps go without the CUDA graph that the run asks for, if that is news.
    pub fn take_warning(&self) -> Option<String> {
        self.replay().warning.take()
    }

    fn launch_pass(
        &self,
        step: u64,
        micro_batches: &[TokenBatch],
        mut enter: impl FnMut(Phase) + Send,
    ) -> (GradientSums, Vec<Tensor<1>>) {
        let (mut sums, mut last) = (self.empty_sums(micro_batches), None);
        let schedule = Schedule { micro_batches: micro_batches.len(), ..self.schedule };
        let announce = |task: Task| {
            let phase = neox_plan::phase_of(task, schedule);
            if last.replace(phase) != Some(phase) {
                enter(phase);
            }
        };
        let keyed = self.keyed(step, micro_batches);
        let tasks = schedule.tasks_in(&self.optimizer.parallel().pipeline);
        let pass =
            || self.model.run_pass(self.executor().announcing(announce), tasks, &keyed, &mut sums);
        let rewards = among_workers(&self.device, pass);
        (sums, rewards)
    }

    /// What runs its model, wherever the weights are.
    pub fn executor(&self) -> Executor<'static> {
        Executor::new(self.optimizer.parallel())
    }

    /// Sums in which every counted token or pair of the step weighs the same, on any replica.
    pub(crate) fn empty_sums(&self, micro_batches: &[TokenBatch]) -> GradientSums {
        let counts: Vec<_> = micro_batches.iter().map(TokenBatch::counted).collect();
        self.optimizer.begin_weighted_step(&counts)
    }

    /// The place in the step of this replica's micro batch `own`. Replicas take them in turn.
    pub(crate) fn place_of(&self, own: usize) -> u64 {
        let replicas = &self.optimizer.parallel().replicas;
        (own * replicas.size() + replicas.rank()) as u64
    }

    /// Each micro batch with what draws its dropout masks.
    pub(crate) fn keyed(&self, step: u64, own: &[TokenBatch]) -> Vec<(TokenBatch, RandomKey)> {
        let key = |index| self.dropout.child(step).child(self.place_of(index));
        own.iter().enumerate().map(|(index, batch)| (batch.clone(), key(index))).collect()
    }

    /// Applies the gradients in place, or skips the step if they overflowed.
    pub fn update(mut self, lr: f64, gradients: GradientSums) -> Result<(Self, StepReport), Error> {
        let report;
        (self.model, report) =
            self.optimizer.step(lr, self.model, gradients).map_err(|failed| failed.error)?;
        Ok((self, report))
    }
}

/// This rank's place in the run, with any files that it offloads to.
fn parallel(
    run: &Run,
    parameters: &[Parameter],
    groups: &ProcessGroups,
) -> Result<Parallel, Error> {
    let open = |place: &neox_config::Place, block: &str| match place {
        neox_config::Place::Device => Ok(Place::Device),
        neox_config::Place::Host => Ok(Place::Host),
        neox_config::Place::File(folder) => {
            let made =
                std::fs::create_dir_all(folder).map_err(|it| format!("{}: {it}", folder.display()));
            let scratch = made.and_then(|()| Scratch::new(folder).map_err(|it| it.to_string()));
            let key = format!("zero_optimization.{block}.nvme_path");
            scratch.map(Place::File).map_err(|problem| refusal(&key, &problem))
        }
    };
    let (mut parallel, groups) = (Parallel::default(), groups.clone());
    (parallel.replicas, parallel.tensor_group) = (groups.replicas, groups.tensor_group);
    parallel.pipeline = groups.pipeline;
    parallel.offload.weights = open(&run.offload.weights, "offload_param")?;
    parallel.offload.state = open(&run.offload.state, "offload_optimizer")?;
    optimizer::divide(run, parameters, &mut parallel);
    Ok(parallel)
}

fn refusal(key: &str, problem: &str) -> Error {
    neox_store::Error::input(format!("`{key}`"), problem).into()
}

/// Has a GPU's pool make its pages as large as the run will need, before anything is in them.
///
/// They follow the largest tensor so far. Each time that grows, the older pages stay reserved for
/// the weights in them, and their gaps are never filled.
pub(crate) fn size_pages(run: &Run, vocab: usize, device: &Device) -> Result<(), Error> {
    if lowbit_kernels::is_gpu(device) {
        // The largest tensor is the same on every kind of GPU, but for attention's small tiles.
        let len = Plan::new(run, vocab, DeviceChoice::Cuda(0))?.largest.div_ceil(size_of::<f32>());
        let _block = Tensor::<1>::empty([len], (device, DType::F32));
        device.sync().map_err(burn_lowbit::Error::device)?;
    }
    Ok(())
}
