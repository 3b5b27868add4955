//! What the kernels of each stage hold for one micro batch.

use burn_lowbit::nn::{Chunks, LossHead};
use lowbit_kernels::{AttentionTiles, is_fusable_head, rows_per_band};
use neox_config::{Fullest, Model, Parameter, Run, Storage};
use neox_device::DeviceChoice;
use neox_model::optimizer;

use crate::blocks::Blocks;
use crate::state::Stage;

const FP32: usize = size_of::<f32>();

/// One stage's allocations, its input included.
pub(crate) struct Costs {
    /// What its graph keeps for going backward.
    pub graph: Blocks,
    /// The most at any time while it builds that graph.
    pub with_graph: Blocks,
    /// The same while it runs forward without one.
    pub without_graph: Blocks,
    /// The same while it goes backward, with its graph and all gradients.
    pub backward: Blocks,
}

/// Which of `causal_attention`'s forms runs.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Attention {
    Host,
    Flash,
    Tiled,
}

pub(crate) struct Activations<'a> {
    run: &'a Run,
    /// With this rank's shard of the MLP.
    model: Model,
    /// The ranks that share the heads and the vocabulary.
    /// Of attention.
    shards: usize,
    vocab: usize,
    device: DeviceChoice,
    /// Of a sample.
    length: usize,
    tokens: usize,
    /// Those of them whose targets count, and so reach the head.
    counted: usize,
    /// The bytes of a weight, an activation or a fresh gradient.
    element: usize,
}

impl<'a> Activations<'a> {
    pub fn new(run: &'a Run, vocab: usize, device: DeviceChoice) -> Self {
        let (micro, shards) = (run.batch.micro * run.sequences_per_sample(), run.parallel.shards);
        let (length, counted) = match run.data.fullest {
            Some(Fullest { length, counted_in_sample, counted_in_batch }) => {
                (length, counted_in_batch.min(micro * counted_in_sample).max(1))
            }
            None => (run.batch.seq_length, micro * run.batch.seq_length),
        };
        let model = Model { intermediate: run.model.intermediate / shards, ..run.model.clone() };
        let sharers = if vocab.is_multiple_of(run.parallel.most_shards) { shards } else { 1 };
        let shards = if model.splits_attention() { shards } else { 1 };
        let (vocab, element) = (vocab / sharers, optimizer::precision(run).dtype().size());
        Self { run, model, shards, vocab, device, length, tokens: micro * length, counted, element }
    }

    /// For the stages that have these `gradients`.
    pub fn of_stages(&self, gradients: &[Stage]) -> Vec<Costs> {
        let blocks = gradients[1..gradients.len() - 1].iter().enumerate();
        let blocks = blocks.map(|(number, gradients)| self.block(number, gradients.whole[0]));
        [self.embeddings(gradients[0].whole[0])]
            .into_iter()
            .chain(blocks)
            .chain([self.head()])
            .collect()
    }

    fn embeddings(&self, gradients: Blocks) -> Costs {
        let (graph, forward) = (Blocks::NONE, self.stream() * 2);
        Costs { graph, with_graph: forward, without_graph: forward, backward: gradients + forward }
    }

    fn block(&self, number: usize, gradients: Blocks) -> Costs {
        let Model { hidden, intermediate, parallel_residual, shared_norm, qk_norm, heads, .. } =
            self.model;
        let (stream, widest) = (self.stream(), self.model.first_mlp_width());
        // A linear layer keeps its input for its weight, or for an adapter.
        let keeps = |it: Parameter| {
            self.run.frozen.as_ref().is_none_or(|frozen| !frozen.adapters(&it).is_empty())
        };
        let keeps_input: Vec<_> = self.model.matrices(number).map(keeps).collect();
        let (size, mixed) = (self.model.head_size(), self.model.attention_width() / self.shards);
        let projected = self.rows(self.model.qkv_width() / self.shards);
        // After GPT-NeoX's QK norm, every head has a key and a value of its own.
        let qkv = if qk_norm { self.rows(3 * mixed) } else { projected };
        let normalized =
            (self.rows(mixed) + self.rows(self.model.kv_heads * size)).when(self.model.head_norms);
        let is_flash = self.attention() == Attention::Flash;

        // The norm's output, the queries, keys and values, and their mix.
        let kept_by_attention = stream.when(keeps_input[0])
            + stream.when(self.model.post_norms)
            + self.rows(mixed).when(keeps_input[1] || is_flash)
            + qkv
            + self.rows(2 * mixed).when(qk_norm)
            + normalized
            + matrix(self.tokens, 2 * heads / self.shards, FP32).when(is_flash);
        // The norm's input and output unless attention has the same, and both sides of the nonlinearity.
        let kept_by_mlp = stream.when(!parallel_residual && !shared_norm)
            + stream.when(!shared_norm && keeps_input[2])
            + self.rows(widest)
            + stream.when(self.model.post_norms);
        // An adapter keeps the product of its first matrix.
        // Those over parts of a layer also keep their matrices, joined.
        let kept_by_adapter = |layer: Parameter| {
            let adapters =
                self.run.frozen.as_ref().map_or(Vec::new(), |frozen| frozen.adapters(&layer));
            let ranks = adapters.iter().map(|it| it.a.shape[0]).sum();
            let joined = matrix(layer.shape.iter().sum(), ranks, self.element);
            self.rows(ranks) + joined.when(adapters.iter().any(|it| it.part.is_some()))
        };
        let kept_by_adapters: Blocks = self.model.matrices(number).map(kept_by_adapter).sum();
        let up_to_nonlinearity = stream + kept_by_attention + kept_by_mlp + kept_by_adapters;
        let graph = up_to_nonlinearity + self.rows(intermediate).when(keeps_input[3]);

        // Going forward, the fullest moment is at the sum of a branch, at the nonlinearity, or in
        // attention. An adapter adds its layer's output to its own.
        let inner = self.rows(intermediate);
        let codes =
            self.codes() + matrix(self.tokens, intermediate, 1).when(self.is_frozen_in_int8());
        let adapted = (self.rows(widest) * 2).when(self.is_frozen() && keeps_input[2]);
        let attending =
            qkv + (qkv + normalized).when(qk_norm || self.model.head_norms).or(self.scores(1));
        // With stored codes, the product of the input's remainder waits in FP32 for the other.
        let fine = (matrix(self.tokens, hidden, 1) + matrix(self.tokens, widest, FP32))
            .when(self.run.int8.is_some() && self.run.optimizer.has_int8_weights());
        let passing =
            (self.rows(widest) + inner.or(fine)).or(adapted).or(inner + codes).or(attending);

        // Going backward, it is in the MLP, in attention, or at the end.
        let [first, second] = [widest, intermediate]
            .map(|rows| matrix(rows, hidden, self.element).when(!self.is_frozen()));
        let is_coded = self.run.frozen.as_ref().is_some_and(|it| it.base != Storage::Float);
        let widened = self.banded(self.tokens, [hidden, intermediate]).when(is_coded);
        let masked = stream.when(self.model.hidden_dropout > 0.0);
        let in_mlp = graph + masked + self.rows(widest) + second + widened + self.codes();
        // Tiles' gradients are joined into a copy.
        let of_qkv = qkv + qkv.when(self.attention() == Attention::Tiled);
        // The host finds each head's share in the gradients of a key and a value, and then adds them.
        let shares = matrix(self.length, 2 * size, FP32) * (heads / self.model.kv_heads);
        let scratch = self.scores(2) + shares.when(self.attention() == Attention::Host && !qk_norm);
        let in_attention = stream + kept_by_attention + of_qkv + scratch + first + second;
        let at_end = stream * 3 + projected + gradients;
        Costs {
            graph,
            with_graph: (graph + stream * 2 + inner.when(!keeps_input[3]) + codes)
                .or(up_to_nonlinearity + stream + fine),
            without_graph: stream * 3 + passing,
            backward: stream + in_mlp.or(in_attention).or(at_end),
        }
    }

    fn head(&self) -> Costs {
        let (weight, on_gpu) = ([self.vocab, self.model.hidden], !self.device.uses_host_memory());
        let chunks = match self.run.dpo {
            Some(_) => {
                Chunks::Classes(LossHead::classes_per_chunk(self.counted, weight[1], on_gpu))
            }
            None => {
                let trained = (!self.is_frozen()).then(|| optimizer::precision(self.run).dtype());
                LossHead::chunks(self.counted, weight, on_gpu, trained)
            }
        };
        match chunks {
            Chunks::Tokens(chunk) => self.head_by_tokens(chunk.min(self.counted)),
            Chunks::TokensThenClasses(tokens, classes) => {
                self.head_by_both(tokens.min(self.counted), classes)
            }
            Chunks::Classes(chunk) => self.head_by_classes(chunk.min(self.vocab)),
        }
    }

    /// The loss takes its gradients going backward.
    fn head_by_classes(&self, chunk: usize) -> Costs {
        let Self { counted, element, model: Model { hidden, .. }, .. } = *self;
        let input = matrix(counted, hidden, element);
        let graph = self.stream() + input.when(counted < self.tokens) + input;
        let (logits, grad) = (self.logits(counted, chunk), matrix(counted, chunk, element));
        let [sums, rounded] =
            [FP32, element].map(|it| matrix(chunk, hidden, it).when(!self.is_frozen()));
        let passing = matrix(counted, hidden, FP32)
            + (grad + logits.or(sums)).or(sums + rounded)
            + self.head_codes(chunk);
        let (forward, backward) =
            (graph + logits, graph + self.table_gradient() + passing.or(self.stream() * 2));
        Costs { graph, with_graph: forward, without_graph: forward, backward }
    }

    /// The loss keeps its logits' gradients, and takes the weight's going backward.
    fn head_by_both(&self, tokens: usize, classes: usize) -> Costs {
        let Self { counted, vocab, element, model: Model { hidden, .. }, .. } = *self;
        let input = matrix(counted, hidden, element);
        let (whole, rest) = (counted / tokens, counted % tokens);
        let kept = if self.has_int8_head() { 1 } else { element };
        let [of_whole, of_rest] = [tokens, rest].map(|rows| matrix(rows, vocab, kept));
        let unkept = matrix(tokens, vocab, element - kept);
        let before = self.stream() + input.when(counted < self.tokens) + input + of_whole * whole;
        let last = self.logits(tokens, vocab).or(of_rest + matrix(rest, vocab, FP32));
        let (graph, forward) =
            (before + of_rest + input, before + last + unkept + self.head_codes(vocab));
        let run = matrix(classes, hidden, FP32) + matrix(classes, hidden, element);
        let backward = graph + self.table_gradient() + run;
        Costs { graph, with_graph: forward, without_graph: forward, backward }
    }

    /// The loss takes its gradients as it goes forward.
    fn head_by_tokens(&self, chunk: usize) -> Costs {
        let Self { counted, vocab, element, model: Model { hidden, .. }, .. } = *self;
        let is_coded = self.run.frozen.as_ref().is_some_and(|it| it.base == Storage::Nf4);
        let logits = |tokens| {
            let banded = self.banded(tokens, [vocab, hidden]).when(is_coded);
            self.logits(tokens, vocab) + matrix(tokens, vocab, element) + banded
        };
        let table_sums = matrix(vocab, hidden, FP32).when(!self.is_frozen());
        let (input, input_sums) = (matrix(counted, hidden, element), matrix(chunk, hidden, FP32));
        // The sums of the table's gradient begin after the first chunk's logits have gone.
        let (whole, rest) = (counted / chunk, counted % chunk);
        let first = logits(chunk).or(matrix(chunk, vocab, element) + table_sums);
        let last_whole = (logits(chunk) + table_sums + input_sums * (whole - 1)).when(whole > 1);
        let last = (logits(rest) + table_sums + input_sums * whole).when(rest > 0);
        // Then the input's sums are joined, and both are rounded to the run's precision.
        let joined = matrix(counted, hidden, FP32) * 2 + table_sums;
        let rounded = input + table_sums + self.table_gradient();
        let picked = self.stream() + input.when(counted < self.tokens);
        let passing = input + first.or(last_whole).or(last) + self.head_codes(vocab);
        let forward = picked + passing.or(joined).or(rounded);
        let graph = picked + input + self.table_gradient();
        Costs {
            graph,
            with_graph: forward,
            without_graph: forward,
            backward: graph + self.stream(),
        }
    }

    /// In an INT8 head, the codes of their gradient and the weight's transposed ones then take their place.
    fn logits(&self, tokens: usize, classes: usize) -> Blocks {
        let codes = matrix(tokens, classes, 1) + self.head_codes(classes);
        matrix(tokens, classes, FP32).or(codes.when(self.has_int8_head() && tokens > 0))
    }

    /// An INT8 head has so many rows of its weight as codes.
    fn head_codes(&self, rows: usize) -> Blocks {
        matrix(rows, self.model.hidden, 1).when(self.has_int8_head())
    }

    fn has_int8_head(&self) -> bool {
        self.run.int8.as_ref().is_some_and(|int8| int8.head)
    }

    /// One activation as wide as the residual stream.
    pub fn stream(&self) -> Blocks {
        self.rows(self.model.hidden)
    }

    /// That of the token table or of the head, unless those are frozen.
    pub fn table_gradient(&self) -> Blocks {
        matrix(self.vocab, self.model.hidden, self.element).when(!self.is_frozen())
    }

    /// One activation with `width` elements for each token.
    fn rows(&self, width: usize) -> Blocks {
        matrix(self.tokens, width, self.element)
    }

    fn is_frozen(&self) -> bool {
        self.run.frozen.is_some()
    }

    fn is_frozen_in_int8(&self) -> bool {
        self.run.frozen.as_ref().is_some_and(|frozen| frozen.base.is_int8())
    }

    /// What the input's gradient takes over a `weight` that is stored as codes. CubeCL decodes a band of
    /// it at a time, and sums in FP32.
    fn banded(&self, tokens: usize, weight: [usize; 2]) -> Blocks {
        let rows = rows_per_band(weight, !self.device.uses_host_memory());
        let band = matrix(rows, weight[1], self.element);
        (band + matrix(tokens, weight[1], FP32)).when(self.device != DeviceChoice::Cpu)
    }

    /// The codes of both operands of the widest INT8 product.
    fn codes(&self) -> Blocks {
        let (widest, hidden) = (self.model.first_mlp_width(), self.model.hidden);
        let operands = matrix(self.tokens, widest, 1) + matrix(self.tokens.max(widest), hidden, 1);
        operands.when(self.run.int8.is_some())
    }

    fn attention(&self) -> Attention {
        let suits_flash = self.element < FP32 && is_fusable_head(self.model.head_size());
        match self.device {
            DeviceChoice::Cpu => Attention::Host,
            DeviceChoice::Cuda(_) if suits_flash => Attention::Flash,
            _ => Attention::Tiled,
        }
    }

    /// The scores of one tile, each in FP32 and in the run's precision, `copies` times.
    fn scores(&self, copies: usize) -> Blocks {
        let (tiles, length) = (AttentionTiles::default(), self.length);
        let rows = self.model.heads / self.shards * tiles.queries.min(length);
        let samples = (tiles.scores / rows / length).clamp(1, self.tokens / length);
        let tile = |element| matrix(samples * rows, length, element);
        ((tile(FP32) + tile(self.element)) * copies).when(self.attention() == Attention::Tiled)
    }
}

fn matrix(rows: usize, columns: usize, element: usize) -> Blocks {
    Blocks::one(rows as f64 * columns as f64 * element as f64)
}
