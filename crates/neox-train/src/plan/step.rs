//! What each phase holds at its fullest, beside the weights and their state.
//!
//! This follows `GptNeox::accumulate_gradients` and the kernels under it, tensor by tensor. A test
//! holds each phase against the allocator's count, and fails when they drift apart.

use lowbit_kernels::{AttentionTiles, is_fusable_head};
use neox_config::{LINEAR_LAYERS, Model, Parallel, Run};
use neox_model::Pass;

use super::blocks::{Blocks, MIB};
use super::state::{LISTED_BLOCKS, State};
use crate::profile::Phase;
use crate::{DeviceChoice, optimizer};

const FP32: usize = size_of::<f32>();
/// What a rank sends through MPI at a time.
const MPI_ROUND: f64 = 4.0 * MIB;

/// Which of `causal_attention`'s forms runs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Attention {
    Host,
    Flash,
    Tiled,
}

pub(super) struct Step<'a> {
    run: &'a Run,
    /// With this rank's part of the MLP.
    model: Model,
    /// The ranks that share the heads and the vocabulary.
    parts: usize,
    state: &'a State,
    vocab: usize,
    device: DeviceChoice,
    /// In one micro batch.
    tokens: usize,
    /// The bytes of a weight, an activation or a fresh gradient.
    element: usize,
}

impl<'a> Step<'a> {
    pub fn new(run: &'a Run, state: &'a State, vocab: usize, device: DeviceChoice) -> Self {
        let tokens = run.batch.micro * run.batch.seq_length;
        let element = optimizer::config(run).precision.dtype().size();
        let parts = run.parallel.parts;
        let model = Model { intermediate: run.model.intermediate / parts, ..run.model.clone() };
        Self { run, model, parts, state, vocab: vocab / parts, device, tokens, element }
    }

    pub fn phases(&self) -> [(Phase, Blocks); 5] {
        [
            (Phase::Loading, self.loading()),
            (Phase::Model(Pass::Forward), self.earlier_sums() + self.forward()),
            (Phase::Model(Pass::LossHead), self.earlier_sums() + self.loss_head()),
            (Phase::Model(Pass::Backward), self.backward()),
            (Phase::Optimizer, self.sums() + self.parameter_figures()),
        ]
    }

    /// The gradients of a whole step.
    pub fn sums(&self) -> Blocks {
        let widened = self.run.batch.accumulation > 1 && self.run.optimizer.fp32_gradients;
        match (self.keeps_shards(), widened) {
            (true, _) => self.state.shards[usize::from(widened)],
            (false, true) => self.state.widened,
            (false, false) => self.state.trained,
        }
    }

    /// Whether a gradient gives way to this replica's shard of it as soon as it is made.
    fn keeps_shards(&self) -> bool {
        let Parallel { replicas, zero_stage, .. } = self.run.parallel;
        replicas > 1 && (zero_stage == 2 || zero_stage == 1 && !self.accumulates())
    }

    /// The most that travels among replicas: two buckets of whole gradients that are to become
    /// shards, the shards of one, and MPI's buffers. A bucket overshoots by up to one tensor.
    fn under_way(&self) -> Blocks {
        let replicas = self.run.parallel.replicas;
        let wanted = (optimizer::bucket_len(self.run) * self.element) as f64;
        let bucket = self.state.trained.used.min(wanted + self.state.block.largest);
        let gradients = Blocks::one(bucket) * 2 + Blocks::one(bucket / replicas as f64);
        let round = bucket.min(MPI_ROUND);
        let buffers = Blocks::one(round) * 2 + Blocks::one(round / replicas as f64);
        gradients.when(self.keeps_shards())
            + buffers.when(replicas > 1 && self.device == DeviceChoice::Cpu)
    }

    fn accumulates(&self) -> bool {
        self.run.own_micro_batches() > 1
    }

    /// From its second micro batch on, a step holds all its gradients beside its activations.
    fn earlier_sums(&self) -> Blocks {
        self.sums().when(self.accumulates())
    }

    /// One activation with `width` elements for each token.
    fn rows(&self, width: usize) -> Blocks {
        matrix(self.tokens, width, self.element)
    }

    /// One activation as wide as the residual stream.
    fn stream(&self) -> Blocks {
        self.rows(self.model.hidden)
    }

    fn is_frozen(&self) -> bool {
        self.run.frozen.is_some()
    }

    /// A gradient of the token table or of the head, unless those are frozen.
    fn table(&self, element: usize) -> Blocks {
        matrix(self.vocab, self.model.hidden, element).when(!self.is_frozen())
    }

    /// Whether linear layer number `index` keeps its input, for its weight or for an adapter.
    fn keeps_input(&self, index: usize) -> bool {
        let path = |block| format!("layers.{block}.{}", LINEAR_LAYERS[index]);
        let blocks = || (0..self.model.layers).take(LISTED_BLOCKS);
        self.run
            .frozen
            .as_ref()
            .is_none_or(|it| blocks().any(|block| it.lora_of(&path(block)).is_some()))
    }

    /// The codes of both operands of the widest INT8 product.
    fn codes(&self) -> Blocks {
        let (widest, hidden) = (self.model.first_mlp_width(), self.model.hidden);
        let operands = matrix(self.tokens, widest, 1) + matrix(self.tokens.max(widest), hidden, 1);
        operands.when(self.run.int8.is_some())
    }

    /// Flex copies the zeros of each new tensor of state. That shows when the last one is made.
    /// A part is cut from a whole tensor.
    fn loading(&self) -> Blocks {
        let whole = Blocks::one(self.state.widened.largest * self.parts as f64);
        self.state.last_part.when(self.device == DeviceChoice::Cpu).or(whole.when(self.parts > 1))
    }

    /// What the leader gathers of its largest tensor in a save, if ranks divide any.
    pub fn gathering(&self) -> Blocks {
        let Parallel { replicas, zero_stage, .. } = self.run.parallel;
        let shards = if zero_stage > 0 { replicas } else { 1 };
        let own = self.state.moments.or(self.state.master).largest;
        let part = (own * shards as f64).max(self.state.weights.largest);
        let gathers = self.run.checkpoints.save.is_some() && shards * self.parts > 1;
        let in_replica = Blocks::one(own) + Blocks::one(part);
        let in_model = Blocks::one(part) + Blocks::one(part * self.parts as f64);
        in_replica.or(in_model.when(self.parts > 1)).when(gathers && self.device.uses_host_memory())
    }

    fn attention(&self) -> Attention {
        let head = self.model.hidden / self.model.heads;
        let suits_flash = self.element < FP32 && is_fusable_head(head);
        match self.device {
            DeviceChoice::Cpu => Attention::Host,
            DeviceChoice::Cuda(_) if suits_flash => Attention::Flash,
            _ => Attention::Tiled,
        }
    }

    /// Attention takes a key and a value for every head, even where heads share them.
    fn qkv(&self) -> Blocks {
        self.rows(3 * self.model.hidden / self.parts)
    }

    /// What the backward pass keeps of attention: the norm's output, the queries, keys and values,
    /// and their mix.
    fn kept_by_attention(&self) -> Blocks {
        let before_norm = self.rows(2 * self.model.hidden).when(self.model.qk_norm);
        let statistics = matrix(self.tokens, 2 * self.model.heads / self.parts, FP32);
        let is_flash = self.attention() == Attention::Flash;
        self.stream().when(self.keeps_input(0))
            + self.rows(self.model.hidden / self.parts).when(self.keeps_input(1) || is_flash)
            + self.qkv()
            + before_norm
            + statistics.when(is_flash)
    }

    /// Of the MLP: its norm's input and output unless attention has the same, and both sides of
    /// the nonlinearity.
    fn kept_by_mlp(&self) -> Blocks {
        let Model { parallel_residual, shared_norm, intermediate, .. } = self.model;
        let own = usize::from(!parallel_residual && !shared_norm)
            + usize::from(!shared_norm && self.keeps_input(2));
        self.stream() * own
            + self.rows(self.model.first_mlp_width())
            + self.rows(intermediate).when(self.keeps_input(3))
    }

    /// Of a block, with its input.
    fn kept_by_block(&self) -> Blocks {
        self.stream() + self.kept_by_attention() + self.kept_by_mlp()
    }

    /// The blocks that go backward together, and how many such stages there are.
    fn stages(&self) -> (usize, usize) {
        let blocks = self.run.recompute_layers.unwrap_or(1).min(self.model.layers);
        (blocks, self.model.layers.div_ceil(blocks))
    }

    /// What a stage holds between its forward pass and its turn to go backward.
    fn waiting_stage(&self) -> Blocks {
        if self.run.recompute_layers.is_some() { self.stream() } else { self.kept_by_block() }
    }

    /// All that the forward pass leaves, with its output.
    fn after_forward(&self) -> Blocks {
        self.waiting_stage() * self.stages().1 + self.stream()
    }

    /// The last block, at the sum of a branch. A block that will be recomputed holds one side of
    /// its nonlinearity and the other, or its queries, keys and values before and after turning.
    fn forward(&self) -> Blocks {
        let widest = self.rows(self.model.first_mlp_width());
        // An adapter's output is added to a copy of its layer's.
        let adapted = (widest * 3).when(self.is_frozen() && self.keeps_input(2));
        let mlp = (widest + self.rows(self.model.intermediate)).or(adapted);
        let intermediate = self.rows(self.model.intermediate);
        let codes =
            self.codes() + matrix(self.tokens, self.model.intermediate, 1).when(self.is_frozen());
        let passing = match self.run.recompute_layers {
            Some(_) => mlp.or(intermediate + codes).or(self.qkv() * 2 + self.scores(1)),
            None => intermediate.when(!self.keeps_input(3)) + codes,
        };
        self.after_forward() + self.stream() + passing
    }

    /// The scores of one tile, each in FP32 and in the run's precision, `copies` times.
    fn scores(&self, copies: usize) -> Blocks {
        let (tiles, length) = (AttentionTiles::default(), self.run.batch.seq_length);
        let rows = self.model.heads / self.parts * tiles.queries.min(length);
        let samples = (tiles.scores / rows / length).clamp(1, self.run.batch.micro);
        let tile = |element| matrix(samples * rows, length, element);
        ((tile(FP32) + tile(self.element)) * copies).when(self.attention() == Attention::Tiled)
    }

    fn loss_head(&self) -> Blocks {
        let on_gpu = !self.device.uses_host_memory();
        let chunk = neox_model::loss_chunk(self.tokens, self.vocab, on_gpu, !self.is_frozen())
            .min(self.tokens);
        let logits =
            |tokens| matrix(tokens, self.vocab, FP32) + matrix(tokens, self.vocab, self.element);
        let (table_sums, input_sums) = (self.table(FP32), matrix(chunk, self.model.hidden, FP32));
        // The sums of the table's gradient begin after the first chunk's logits have gone.
        let (whole, rest) = (self.tokens / chunk, self.tokens % chunk);
        let first = logits(chunk).or(matrix(chunk, self.vocab, self.element) + table_sums);
        let last_whole = (logits(chunk) + table_sums + input_sums * (whole - 1)).when(whole > 1);
        let last = (logits(rest) + table_sums + input_sums * whole).when(rest > 0);
        // Then the input's sums are joined, and both are rounded to the run's precision.
        let joined = matrix(self.tokens, self.model.hidden, FP32) * 2 + table_sums;
        let rounded = self.stream() + table_sums + self.table(self.element);
        let in_chunks = self.stream() + first.or(last_whole).or(last);
        self.after_forward() + in_chunks.or(joined).or(rounded)
    }

    /// Gradients grow and activations shrink by the same amounts in every stage, so the fullest is
    /// the first or the last. The embeddings follow.
    fn backward(&self) -> Blocks {
        let (blocks, stages) = self.stages();
        let stage = |done: usize| {
            let so_far = self.table(self.element) + self.state.block * (done * blocks);
            let sums = match self.keeps_shards() {
                _ if self.accumulates() => self.sums(),
                true if done > 0 => self.sums(),
                _ => so_far,
            };
            sums + self.under_way()
                + self.waiting_stage() * (stages - 1 - done)
                + self.inside_stage(blocks)
        };
        // A lone gradient becomes its sum, and any other is added to one.
        let fresh = self
            .table(self.element)
            .when(self.accumulates() || self.model.tied_head || self.keeps_shards());
        let embeddings = self.sums() + self.under_way() + fresh + self.stream() * 2;
        // The forward pass's output stays to the end.
        self.stream() + stage(0).or(stage(stages - 1)).or(embeddings)
    }

    /// The same holds for a stage's blocks, whose gradients are collected together.
    fn inside_stage(&self, blocks: usize) -> Blocks {
        let block = |done: usize| {
            let others = self.state.block * done + self.kept_by_block() * (blocks - 1 - done);
            others + self.inside_block()
        };
        block(0).or(block(blocks - 1))
    }

    /// One block with the gradient of its output: in its MLP, in its attention, and at its end.
    fn inside_block(&self) -> Blocks {
        let Model { hidden, intermediate, .. } = self.model;
        let widest = self.model.first_mlp_width();
        let [first, second] = [widest, intermediate]
            .map(|rows| matrix(rows, hidden, self.element).when(!self.is_frozen()));
        // A frozen layer sums its input's gradient in FP32.
        let frozen = matrix(self.tokens, intermediate, FP32).when(self.is_frozen());
        let in_mlp = self.kept_by_block() + self.rows(widest) + second + frozen + self.codes();
        // Tiles' gradients are joined into a copy.
        let gradients = self.qkv() * if self.attention() == Attention::Tiled { 2 } else { 1 };
        let in_attention =
            self.stream() + self.kept_by_attention() + gradients + self.scores(2) + first + second;
        let at_end =
            self.stream() * 3 + self.rows(self.model.qkv_width() / self.parts) + self.state.block;
        self.stream() + in_mlp.or(in_attention).or(at_end)
    }

    /// TensorBoard's figures for a parameter take two FP32 copies of it.
    fn parameter_figures(&self) -> Blocks {
        let wanted = self.run.tensorboard.as_ref().is_some_and(|board| {
            board.gradient_norms || board.gradient_zeros || board.parameter_norms
        });
        (Blocks::one(self.state.widened.largest) * 2).when(wanted)
    }
}

fn matrix(rows: usize, columns: usize, element: usize) -> Blocks {
    Blocks::one(rows as f64 * columns as f64 * element as f64)
}
