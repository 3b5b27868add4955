//! The whole network, and its forward pass.

use burn::module::Module;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use lowbit_kernels::{
    RandomKey, RotaryTable, add, convert, dropout, embedding, is_gpu, linear_cross_entropy, matmul,
    split_cross_entropy,
};
use neox_config::{Init, Model, Positions};

use crate::TokenBatch;
use crate::block::Block;
use crate::context::{Context, Site};
use crate::init::Initializer;
use crate::layers::{Norm, Table};
use crate::parts::Parts;
use crate::sequences::Sequences;
use crate::tokens::ids_tensor;

/// The loss head holds about this many logits at once: 512 tokens at GPT-2's vocabulary. Fewer
/// would cost speed, since every chunk passes over the head's whole gradient.
const LOGITS_PER_CHUNK: usize = 512 * 50_304;

/// How many of a micro batch's `tokens` the loss head takes at once, at most.
pub fn loss_chunk(tokens: usize, vocab: usize, on_gpu: bool, is_trained: bool) -> usize {
    // A frozen head has no gradient to pass over.
    let chunk = LOGITS_PER_CHUNK.div_ceil(if is_trained { vocab } else { 4 * vocab });
    // On a GPU the pass over the head's gradient costs as much as the products. An eighth of the
    // batch keeps the logits in proportion to the other activations.
    if on_gpu { (tokens / 8).clamp(chunk, 4 * chunk) } else { chunk }
}

/// A GPT-NeoX language model.
#[derive(Module, Debug)]
pub struct GptNeox {
    embed_in: Table,
    embed_positions: Option<Table>,
    pub(crate) layers: Vec<Block>,
    pub(crate) final_layer_norm: Norm,
    /// Absent when the head is tied to `embed_in`.
    pub(crate) embed_out: Option<Table>,
    #[module(skip)]
    pub(crate) parts: Parts,
    #[module(skip)]
    config: Model,
    #[module(skip)]
    rotary: Option<RotaryTable>,
    #[module(skip)]
    sinusoids: Option<Tensor<2>>,
}

/// FP32 `[positions, hidden]`: in each row all the sines, then all the cosines.
fn sinusoids(config: &Model, device: &Device) -> Tensor<2> {
    let &Model { max_positions, hidden, .. } = config;
    let frequencies: Vec<f64> =
        (0..hidden / 2).map(|pair| 1e4f64.powf(-2.0 * pair as f64 / hidden as f64)).collect();
    let mut values = Vec::with_capacity(max_positions * hidden);
    for position in 0..max_positions {
        for wave in [f64::sin, f64::cos] {
            values.extend(
                frequencies.iter().map(|frequency| wave(position as f64 * frequency) as f32),
            );
        }
    }
    let data = TensorData::new(values, [max_positions, hidden]);
    Tensor::from_data(data, (&device.clone().inner(), DType::F32))
}

impl GptNeox {
    /// A fresh FP32 model with `vocab` rows in its token table. As in Burn's own layers, a
    /// parameter is drawn when it is first used.
    pub fn new(config: &Model, vocab: usize, key: RandomKey, device: &Device) -> Self {
        let initializer = &mut Initializer::new(key, device);
        let table = |rows, initializer: &mut Initializer| {
            Table::new(rows, config.hidden, config.init, initializer)
        };
        let token_init = if config.stable_tokens { Init::XavierUniform } else { config.init };
        Self {
            embed_in: Table::new(vocab, config.hidden, token_init, initializer)
                .stabilized(config.stable_tokens, initializer),
            embed_positions: (config.positions == Positions::Learned).then(|| {
                table(config.max_positions, initializer)
                    .stabilized(config.stable_positions, initializer)
            }),
            layers: (0..config.layers)
                .map(|layer| Block::new(layer, config, initializer))
                .collect(),
            final_layer_norm: Norm::new(
                config.norm,
                config.hidden,
                config.norm_epsilon,
                initializer,
            ),
            embed_out: (!config.tied_head).then(|| table(vocab, initializer)),
            parts: Parts::default(),
            config: config.clone(),
            rotary: match config.positions {
                Positions::Rotary { dims, base } if dims > 0 => {
                    Some(RotaryTable::new(config.max_positions, dims, base, device))
                }
                _ => None,
            },
            sinusoids: (config.positions == Positions::Sinusoidal)
                .then(|| sinusoids(config, device)),
        }
    }

    /// The shape that it was built with.
    pub fn config(&self) -> &Model {
        &self.config
    }

    /// The rows of its token table, padding and other ranks' included.
    pub fn vocab(&self) -> usize {
        self.embed_in.weight.lazy_shape()[0] * self.parts.count()
    }

    pub(crate) fn device(&self) -> Device {
        self.embed_in.weight.lazy_device()
    }

    /// The mean cross-entropy of the batch's counted targets, as FP32 of shape `[1]`; 0 if there is
    /// none. `noise` draws the dropout masks; without it there is no dropout.
    ///
    /// # Panics
    /// If the sequences are longer than the model's `max_positions`.
    pub fn loss(&self, batch: &TokenBatch, noise: Option<RandomKey>) -> Tensor<1> {
        self.head_loss(self.hidden_states(&batch.inputs, &self.sequences_of(batch), noise), batch)
    }

    /// FP32 logits, `[samples, positions, vocab]`, with no dropout and outside autodiff. Unlike
    /// [`loss`](Self::loss), this holds them all at once.
    pub fn logits(&self, inputs: &Tensor<2, Int>) -> Tensor<3> {
        let ([samples, positions], model) = (inputs.dims(), self.valid());
        let hidden = model.hidden_states(inputs, &model.sequences(0, positions), None);
        model.project(hidden).reshape([samples, positions, self.vocab()])
    }

    /// The FP32 logits of the token that follows `tokens`, of which the model reads as many from
    /// the end as it can.
    ///
    /// # Panics
    /// If `tokens` is empty.
    pub fn next_token_logits(&self, tokens: &[u32]) -> Tensor<1> {
        assert!(!tokens.is_empty(), "logits follow a token");
        let read = &tokens[tokens.len().saturating_sub(self.config.max_positions)..];
        let model = self.valid();
        let inputs = ids_tensor(read.iter().copied(), [1, read.len()], &model.device());
        let hidden = model.hidden_states(&inputs, &model.sequences(0, read.len()), None);
        let last = hidden.narrow(0, read.len() - 1, 1);
        model.project(last).reshape([self.vocab()])
    }

    /// Samples that are one sequence each, of `length` tokens from position `first` on.
    pub(crate) fn sequences(&self, first: usize, length: usize) -> Sequences {
        self.check_positions(first + length);
        Sequences::whole(first, length, self.rotary.as_ref())
    }

    pub(crate) fn sequences_of(&self, batch: &TokenBatch) -> Sequences {
        let Some(boundaries) = &batch.boundaries else {
            return self.sequences(0, batch.inputs.dims()[1]);
        };
        self.check_positions(boundaries.dims()[1]);
        Sequences::packed(boundaries, self.rotary.as_ref(), &batch.inputs.device())
    }

    fn check_positions(&self, positions: usize) {
        let limit = self.config.max_positions;
        assert!(positions <= limit, "{positions} positions are more than the model's {limit}");
    }

    pub(crate) fn context<'a>(
        &'a self,
        sequences: &'a Sequences,
        noise: Option<RandomKey>,
    ) -> Context<'a> {
        Context { config: &self.config, parts: &self.parts, sequences, noise, probe: None }
    }

    pub(crate) fn embed(&self, inputs: &Tensor<2, Int>, context: Context) -> Tensor<2> {
        let tokens = inputs.shape().num_elements();
        let mut x = self.embed_in.look_up(inputs.clone().reshape([tokens]), &self.parts);
        let positions = || context.sequences.positions(tokens, &inputs.device());
        if let Some(table) = &self.embed_positions {
            x = add(x, table.look_up(positions(), &Parts::default()));
        }
        if let Some(table) = &self.sinusoids {
            let waves = convert(table.clone().select(0, positions()), x.dtype());
            x = add(x, waves);
        }
        dropout(x, context.dropout(0, Site::Embeddings))
    }

    fn hidden_states(
        &self,
        inputs: &Tensor<2, Int>,
        sequences: &Sequences,
        noise: Option<RandomKey>,
    ) -> Tensor<2> {
        let context = self.context(sequences, noise);
        self.layers
            .iter()
            .fold(self.embed(inputs, context), |x, block| block.forward(x, context, None))
    }

    fn head(&self) -> Tensor<2> {
        self.embed_out.as_ref().unwrap_or(&self.embed_in).weight.val()
    }

    pub(crate) fn project(&self, x: Tensor<2>) -> Tensor<2> {
        let logits = matmul(self.final_layer_norm.forward(x), self.head().transpose(), DType::F32);
        self.parts.join_columns(logits)
    }

    pub(crate) fn head_loss(&self, x: Tensor<2>, batch: &TokenBatch) -> Tensor<1> {
        let targets = batch.targets.clone().reshape([x.dims()[0]]);
        let Some(rows) = batch.counted_rows() else {
            return self.mean_loss(x, targets);
        };
        // Picking the rows first spares the head, the costliest layer, the tokens of prompts.
        let loss = self.mean_loss(embedding(x, rows.clone()), targets.select(0, rows));
        if batch.counted() == 0 { loss * 0.0 } else { loss }
    }

    fn mean_loss(&self, x: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        let head = self.head();
        let chunk =
            loss_chunk(x.dims()[0], head.dims()[0], is_gpu(&x.device()), head.is_require_grad());
        let x = self.parts.enter(self.final_layer_norm.forward(x));
        match &self.parts.0 {
            Some(ranks) => split_cross_entropy(x, head, targets, chunk, &**ranks),
            None => linear_cross_entropy(x, head, targets, chunk),
        }
    }
}
