//! Models and optimizers on several ranks, against the same on one.

#[cfg(any(feature = "mpi", feature = "cuda"))]
mod backends;
mod parked;
pub mod threads;

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::module::Param;
use burn::tensor::{Device, Tensor, TensorData};
use burn_lowbit::optim::Header;
use burn_lowbit::parallel::{Alone, Pipeline, Place, Scratch};
use burn_lowbit::parameters::{ParameterVisitor, visit_parameters};
use burn_lowbit::pass::Executor;
use burn_lowbit::*;
use neox_config::{Activation, Model, Positions};
use neox_model::{GptNeox, GptNeoxConfig, RandomKey, TokenBatch};

use crate::model::tiny_model;
use crate::support::*;
use threads::{World, on_grid, on_ranks};

on_every_backend!(a_sharded_and_split_model_trains_as_a_whole_one);

const VOCAB: usize = 128;
const MICRO_BATCHES: usize = 6;

type Tensors = BTreeMap<String, TensorData>;

/// One rank's view of a run.
struct Rank {
    model: GptNeox,
    optimizer: Lowbit,
    device: Device,
}

/// A run, with its tensors as one process would hold them.
#[derive(Clone, Debug, PartialEq)]
struct Saved {
    weights: Tensors,
    state: Tensors,
    header: Header,
}

struct Setup<'a> {
    model: Model,
    config: LowbitConfig,
    device: &'a Device,
    from: Option<&'a Saved>,
}

#[derive(Clone, Copy, Debug)]
struct Layout {
    /// Replicas and shards.
    grid: [usize; 2],
    sharding: Sharding,
    /// The first stage of each rank of the pipeline after the first.
    cuts: &'static [usize],
    /// Whether weights wait in a file, and state on the host.
    offloads: bool,
}

impl From<([usize; 2], Sharding)> for Layout {
    fn from((grid, sharding): ([usize; 2], Sharding)) -> Self {
        Self { grid, sharding, cuts: &[], offloads: false }
    }
}

impl Layout {
    fn on_each<T: Send>(self, body: impl Fn(Parallel) -> T + Sync) -> Vec<T> {
        on_ranks(self.grid[0] * self.grid[1] * (self.cuts.len() + 1), |world| {
            body(self.place(&world))
        })
    }

    fn place(self, world: &World) -> Parallel {
        let Self { grid: [replicas, shards], sharding, cuts, offloads } = self;
        let (rank, in_stage) = (world.all.rank(), replicas * shards);
        let (stage, place) = (rank / in_stage, rank % in_stage);
        let mut parallel = Parallel::data(world.group(stage * shards + rank % shards), sharding);
        (parallel.tensor_group, parallel.most_shards) = (world.group(rank / shards), 2);
        let bounds = [&[0], cuts, &[usize::MAX]].concat();
        let link = |label| world.group(label * in_stage + place);
        parallel.pipeline =
            Pipeline::new(world.group(place), bounds[stage]..bounds[stage + 1], link);
        parallel.bucket_len = 1000;
        if offloads {
            parallel.offload.weights = Place::File(Scratch::new(std::env::temp_dir()).unwrap());
            parallel.offload.state = Place::Host;
        }
        parallel
    }
}

impl Setup<'_> {
    fn rank(&self, mut parallel: Parallel) -> Rank {
        let device = self.device.clone().autodiff();
        parallel.splits =
            self.model.parameters(VOCAB).filter_map(|it| Some((it.path, it.split?))).collect();
        parallel.splits.retain(|_, _| self.config.weights != WeightFormat::Int8);
        let config =
            GptNeoxConfig { parallel: parallel.clone(), ..GptNeoxConfig::new(&self.model, VOCAB) };
        let model = match self.from {
            None => config.init(RandomKey::new(1), &device),
            Some(saved) => {
                config.load(&device, |it| saved.weights.get(&it.path).cloned().ok_or(())).unwrap()
            }
        };
        let (model, mut optimizer) = self.config.init_parallel(model, parallel).unwrap();
        if let Some(Saved { header, state, .. }) = self.from {
            optimizer = optimizer.restore(header, |name| state.get(name).cloned()).unwrap();
        }
        Rank { model, optimizer, device: self.device.clone() }
    }

    /// Each step's loss and gradient norm, and the end. Every rank must have the same bits.
    fn train(&self, grid: [usize; 2], sharding: Sharding, steps: u64) -> (Vec<f32>, Saved) {
        self.train_by(Rank::step, (grid, sharding).into(), steps)
    }

    fn train_by(
        &self,
        step: fn(Rank) -> (Rank, StepReport),
        layout: Layout,
        steps: u64,
    ) -> (Vec<f32>, Saved) {
        let mut ends = layout.on_each(|parallel| {
            let (mut rank, mut figures) = (self.rank(parallel), Vec::new());
            for _ in 0..steps {
                rank = noted(step(rank), &mut figures);
            }
            (figures, rank.saved())
        });
        // Only the first rank gets the weights that others have too few of.
        let (figures, first) = &ends[0];
        for (ours, Saved { weights, state, header }) in &ends {
            let has_same_weights = weights.iter().all(|(name, ours)| *ours == first.weights[name]);
            let is_same = (ours, state, header) == (figures, &first.state, &first.header);
            assert!(is_same && has_same_weights, "the ranks of {layout:?} have drifted apart");
        }
        ends.remove(0)
    }
}

/// Adds the loss and the gradient norm of a step, which must have been applied in place, to `figures`.
fn noted((rank, report): (Rank, StepReport), figures: &mut Vec<f32>) -> Rank {
    let StepOutcome::Applied { gradient_norm, copied: 0 } = report.outcome else {
        panic!("{:?}", report.outcome);
    };
    figures.extend([report.loss as f32, gradient_norm as f32]);
    rank
}

impl Rank {
    fn micro_batches(&self) -> Vec<(TokenBatch, RandomKey)> {
        let replicas = &self.optimizer.parallel().replicas;
        let batch = |index| {
            let key = RandomKey::new(self.optimizer.updates()).child(index as u64);
            let tokens: Vec<_> = (0..18).map(|i| key.bits(i) as u32 % VOCAB as u32).collect();
            (TokenBatch::new(&tokens, 8, &self.device), key)
        };
        (replicas.rank()..MICRO_BATCHES).step_by(replicas.size()).map(batch).collect()
    }

    fn step(self) -> (Self, StepReport) {
        self.step_of(MICRO_BATCHES)
    }

    /// With no more than so many micro batches on this replica.
    fn step_of(mut self, most: usize) -> (Self, StepReport) {
        let mut batches = self.micro_batches();
        batches.truncate(most);
        let mut sums = self.optimizer.begin_step(batches.len());
        let (stages, parallel) = (self.model.config().stages(), self.optimizer.parallel());
        let recompute = Some(1).filter(|_| self.optimizer.updates() == 0);
        let schedule =
            pass::Schedule { stages, micro_batches: batches.len(), recompute, spared: 0 };
        let tasks = schedule.tasks_in(&parallel.pipeline);
        self.model.run_pass(Executor::new(parallel), tasks, &batches, &mut sums);
        let (model, report) = self.optimizer.step(0.05, self.model, sums).unwrap();
        (Self { model, ..self }, report)
    }

    fn step_in_backward(mut self) -> (Self, StepReport) {
        let (batches, stages) = (self.micro_batches(), self.model.config().stages());
        let schedule =
            pass::Schedule { stages, micro_batches: batches.len(), recompute: Some(2), spared: 0 };
        let sums = self.optimizer.begin_step(batches.len());
        let executor = Executor::new(self.optimizer.parallel());
        let mut sink = self.optimizer.step_in_backward(0.05, &self.model, sums);
        let (model, _) =
            self.model.run_updating_pass(executor, schedule.tasks_by_stage(), &batches, &mut sink);
        let (model, report) = sink.finish(model).unwrap();
        (Self { model, ..self }, report)
    }

    fn saved(&self) -> Saved {
        struct Join<'a>(&'a Parallel, Tensors);

        impl ParameterVisitor for Join<'_> {
            fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
                let read = |it: Param<Tensor<D>>| it.val().to_data();
                let whole = match self.0.splits.get(path) {
                    None if self.0.pipeline.ranks.size() == 1 => Some(read(self.0.fetch(param))),
                    split => self.0.collect(param, split, read),
                };
                self.1.extend(whole.map(|whole| (path.to_owned(), whole)));
            }
        }

        let mut join = Join(self.optimizer.parallel(), Tensors::new());
        visit_parameters(&self.model, &mut join);
        for (matrix, weight) in self.model.coded_weights() {
            let decode = |it: nn::Weight| it.operand().to_floats().to_data();
            join.1.extend(
                join.0.collect(weight, None, decode).map(|it| (matrix.path + ".decoded", it)),
            );
        }
        let state = self.optimizer.whole_state().map(|it| (it.name.clone(), it.gather())).collect();
        Saved { weights: join.1, state, header: self.optimizer.header() }
    }
}

/// SGD, whose updates show an error in a gradient's size that Adam's would hide.
fn sgd() -> LowbitConfig {
    let config = LowbitConfig::new(SgdConfig::new().with_momentum(0.5));
    config.with_state(StateFormat::Float32).with_block_size(32).with_clip_norm(Some(1.0))
}

fn four_heads() -> Model {
    Model {
        hidden: 32,
        heads: 4,
        kv_heads: 4,
        intermediate: 42,
        hidden_dropout: 0.1,
        attention_dropout: 0.1,
        ..tiny_model()
    }
}

fn assert_follows(setup: &Setup, layouts: &[impl Into<Layout> + Copy]) {
    let (figures, whole) = setup.train([1, 1], Sharding::None, 2);
    for layout in layouts.iter().map(|&it| it.into()) {
        let (ours, saved) = setup.train_by(Rank::step, layout, 2);
        let what = format!("{layout:?}");
        assert_close(&ours, &figures, 1e-6, &what);
        assert_eq!(saved.header, whole.header);
        assert_same_tensors(&saved, &whole, &what);
    }
}

fn assert_same_tensors(saved: &Saved, whole: &Saved, what: &str) {
    for (name, tensor) in whole.weights.iter().chain(&whole.state) {
        let ours = saved.weights.get(name).unwrap_or_else(|| &saved.state[name]);
        assert_eq!(ours.shape(), tensor.shape(), "{name}");
        assert_close(&floats(ours), &floats(tensor), 5e-6, &format!("{name} on {what}"));
    }
}

fn a_sharded_and_split_model_trains_as_a_whole_one(target: &Target) {
    let model = Model { layers: 1, positions: Positions::Alibi, ..four_heads() };
    let setup = Setup { model, config: sgd(), device: &target.device, from: None };
    assert_follows(&setup, &[([2, 2], Sharding::Gradients)]);
}

#[test]
fn every_stage_follows_one_process_on_an_uneven_number_of_replicas() {
    let model = Model { tied_head: true, ..four_heads() };
    let setup = Setup { model, config: sgd(), device: &Device::flex(), from: None };
    let stages = [Sharding::None, Sharding::State, Sharding::Gradients];
    assert_follows(&setup, &stages.map(|stage| ([3, 1], stage)));
}

#[test]
fn every_layout_clips_late_and_updates_in_the_backward_pass_as_one_process_does() {
    let (model, config) =
        (Model { tied_head: true, ..four_heads() }, sgd().with_clip_norm(Some(0.1)));
    let setup = Setup { model, config, device: &Device::flex(), from: None };
    let train = |grid, sharding| setup.train_by(Rank::step_in_backward, (grid, sharding).into(), 2);
    let (figures, whole) = train([1, 1], Sharding::None);
    assert!(figures[1] > 0.1, "nothing is clipped");
    for (grid, sharding) in
        [([3, 1], Sharding::None), ([3, 1], Sharding::State), ([2, 2], Sharding::Gradients)]
    {
        let (ours, saved) = train(grid, sharding);
        assert_close(&ours, &figures, 1e-6, &format!("{grid:?} {sharding:?}"));
        assert_same_tensors(&saved, &whole, &format!("{grid:?} {sharding:?}"));
    }
}

#[test]
fn every_kind_of_block_can_be_split() {
    let parallel = Model { parallel_residual: true, ..four_heads() };
    for model in [
        Model {
            tied_head: true,
            positions: Positions::Learned,
            stable_tokens: true,
            ..parallel.clone()
        },
        Model { shared_norm: true, attention_bias: false, window: Some(3), ..parallel },
        Model { kv_heads: 2, gated: true, activation: Activation::Silu, ..four_heads() },
        Model {
            kv_heads: 2,
            head_size: Some(6),
            positions: Positions::Rotary { dims: 6, base: 100.0 },
            norm: neox_config::Norm::Rms,
            only_qkv_bias: true,
            head_norms: true,
            post_norms: true,
            gains_from_one: true,
            logit_cap: Some(2.0),
            ..four_heads()
        },
        Model { qk_norm: true, kv_heads: 2, ..four_heads() },
        Model { qk_norm: true, norm: neox_config::Norm::Rms, ..four_heads() },
        Model { qk_norm: true, norm: neox_config::Norm::Scale, ..four_heads() },
        Model { kv_heads: 1, head_norms: true, ..four_heads() },
        Model { hidden: 48, heads: 6, kv_heads: 6, positions: Positions::Alibi, ..four_heads() },
    ] {
        let setup = Setup { model, config: sgd(), device: &Device::flex(), from: None };
        assert_follows(&setup, &[([1, 2], Sharding::None)]);
    }
}

#[test]
fn a_split_model_gives_every_rank_all_the_logits() {
    let (device, tokens) = (Device::flex(), [3, 100, 64, 63]);
    let logits = |tensor_group| {
        let shape = four_heads();
        let mut config = GptNeoxConfig::new(&shape, VOCAB);
        (config.parallel.tensor_group, config.parallel.most_shards) = (tensor_group, 2);
        let mut decoder = config.init(RandomKey::new(1), &device).decoder();
        let text = decoder.begin(tokens.len());
        values(&decoder.feed(&[(text, &tokens)]))
    };
    let whole = logits(Arc::new(Alone) as Arc<dyn Ranks>);
    for ours in on_grid([1, 2], |_, group| logits(group)) {
        assert_close(&ours, &whole, 2e-6, "logits");
    }
}

#[test]
fn quantised_state_moves_between_layouts_bit_for_bit() {
    // Its columns are cut at 32, so blocks shrink; and at 21, so those of the MLP keep 32 bits.
    let model = Model { layers: 1, hidden: 64, ..four_heads() };
    let formats = [
        (StateFormat::LogSpan8, WeightFormat::Corrected),
        (StateFormat::LogSpan4, WeightFormat::Master),
        (StateFormat::Dynamic8, WeightFormat::Master),
    ];
    for (state, weights) in formats {
        let config = LowbitConfig::new(AdamWConfig::new())
            .with_precision(Precision::Fp16)
            .with_loss_scale(Some(LossScalerConfig::fixed(256.0)))
            .with_block_size(64)
            .with_min_quantized_len(1024)
            .with_state(state)
            .with_weights(weights);
        let fresh = Setup { model: model.clone(), config, device: &Device::flex(), from: None };
        let (_, saved) = fresh.train([3, 2], Sharding::State, 1);
        let (figures, end) = fresh.train([3, 2], Sharding::State, 3);
        let dense = saved.header.parameters["layers.0.attention.dense.weight"].clone().unwrap();
        assert_eq!((dense.state, dense.block_size), (state, 32));

        let resumed = Setup { from: Some(&saved), ..fresh };
        assert!(resumed.train([3, 2], Sharding::State, 2).1 == end, "{state}");
        for grid in [[1, 1], [2, 1], [1, 2]] {
            assert!(resumed.train(grid, Sharding::Gradients, 0).1 == saved, "{state} on {grid:?}");
            // The last step's figures depend on what the moments meant to the one before.
            let (ours, _) = resumed.train(grid, Sharding::Gradients, 2);
            assert_close(&ours, &figures[2..], 5e-4, &format!("{state} on {grid:?}"));
        }
    }
}

/// A format that is not rounded at random shows that a shard's blocks are the whole tensor's.
#[test]
fn sharding_changes_no_bit_of_bitsandbytes_state() {
    let config = LowbitConfig::new(AdamWConfig::new()).with_state(StateFormat::Dynamic8);
    let config = config.with_block_size(64).with_min_quantized_len(1024);
    let model = Model { hidden: 36, ..four_heads() };
    let setup = Setup { model, config, device: &Device::flex(), from: None };
    let [whole, sharded] = [Sharding::None, Sharding::State].map(|it| setup.train([2, 1], it, 3).1);
    assert!(sharded == whole);
}

#[test]
fn muons_matrices_stay_whole_under_zero_and_cannot_be_split() {
    let config = LowbitConfig::new(MuonConfig::new()).with_state(StateFormat::Float32);
    let config = config.with_block_size(32);
    let setup = Setup { model: four_heads(), config, device: &Device::flex(), from: None };
    let [whole, sharded] = [Sharding::None, Sharding::State].map(|it| setup.train([2, 1], it, 2).1);
    assert!(sharded == whole);
    let held = Layout::from(([2, 1], Sharding::Gradients)).on_each(|parallel| {
        let (rank, _) = setup.rank(parallel).step();
        ["embed_in.weight", "layers.0.attention.dense.weight"]
            .map(|it| rank.optimizer.copies(it).gradient)
    });
    assert_eq!(held, [[1, 2]; 2]);

    on_grid([1, 2], |_, tensor_group| {
        let mut parallel = Parallel::default();
        (parallel.tensor_group, parallel.most_shards) = (tensor_group, 2);
        parallel.splits.insert("weight".to_owned(), Split { axis: 0, segments: vec![16] });
        let model = burn::nn::LinearConfig::new(8, 4).init(&Device::flex().autodiff());
        let error = setup.config.init_parallel(model, parallel).unwrap_err().to_string();
        assert!(error.contains("needs the whole matrix"), "{error}");
    });
}

#[test]
fn each_of_two_replicas_holds_half_the_state() {
    let config = LowbitConfig::new(AdamWConfig::new()).with_precision(Precision::Fp16);
    let model = Model { hidden: 256, intermediate: 1024, ..four_heads() };
    let setup = Setup { model, config, device: &Device::flex(), from: None };
    let held = |sharding| {
        Layout::from(([2, 1], sharding)).on_each(|parallel| {
            let footprint = setup.rank(parallel).optimizer.footprint();
            (footprint.moments + footprint.remainders) as f64
        })
    };
    for (shard, whole) in held(Sharding::State).into_iter().zip(held(Sharding::None)) {
        assert!((0.5..0.51).contains(&(shard / whole)), "{shard} of {whole}");
    }
}

#[test]
fn a_split_that_does_not_fit_its_parameter_is_refused() {
    let refusal = |path: &str, segments| {
        let mut parallel = Parallel::default();
        parallel.splits.insert(path.to_owned(), Split { axis: 0, segments });
        let model = burn::nn::LinearConfig::new(8, 4).init(&Device::flex().autodiff());
        sgd().init_parallel(model, parallel).unwrap_err().to_string()
    };
    assert!(refusal("weight", vec![6]).contains("is [8, 4]"));
    assert!(refusal("wieght", vec![8]).contains("is not in the module"));
}
