//! The whole network, and its forward pass.

use burn::module::Module;
use burn::tensor::{DType, Device, Int, Tensor};
use lowbit_kernels::{RandomKey, RotaryTable, add, dropout, is_gpu, linear_cross_entropy, matmul};
use neox_config::{Init, Model, Positions};

use crate::TokenBatch;
use crate::block::{Block, Context, Site};
use crate::init::Initializer;
use crate::layers::{LayerNorm, Table};
use crate::tokens::ids_tensor;

/// The loss head holds about this many logits at once: 512 tokens at GPT-2's vocabulary. Fewer
/// would cost speed, since every chunk passes over the head's whole gradient.
const LOGITS_PER_CHUNK: usize = 512 * 50_304;

/// A GPT-NeoX language model.
#[derive(Module, Debug)]
pub struct GptNeox {
    embed_in: Table,
    embed_positions: Option<Table>,
    pub(crate) layers: Vec<Block>,
    final_layer_norm: LayerNorm,
    /// Absent when the head is tied to `embed_in`.
    embed_out: Option<Table>,
    #[module(skip)]
    config: Model,
    #[module(skip)]
    rotary: Option<RotaryTable>,
}

/// How many parameters a model has, with `vocab` rows in its token table.
pub fn parameter_count(config: &Model, vocab: usize) -> u128 {
    let [layers, hidden, inner, vocab] =
        [config.layers, config.hidden, config.intermediate, vocab].map(|n| n as u128);
    let block = hidden * (4 * hidden + 2 * inner + 9) + inner;
    let positions =
        if config.positions == Positions::Learned { config.max_positions as u128 } else { 0 };
    let tables = if config.tied_head { vocab } else { 2 * vocab } + positions;
    let norms =
        1 + u128::from(config.stable_tokens) + u128::from(config.stable_positions && positions > 0);
    layers * block + (tables + 2 * norms) * hidden
}

impl GptNeox {
    /// A freshly initialised FP32 model with `vocab` rows in its token table.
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
            final_layer_norm: LayerNorm::new(config.hidden, config.norm_epsilon, initializer),
            embed_out: (!config.tied_head).then(|| table(vocab, initializer)),
            config: config.clone(),
            rotary: match config.positions {
                Positions::Rotary { dims, base } if dims > 0 => {
                    Some(RotaryTable::new(config.max_positions, dims, base, device))
                }
                _ => None,
            },
        }
    }

    /// The shape that it was built with.
    pub fn config(&self) -> &Model {
        &self.config
    }

    /// The rows of its token table, padding included.
    pub fn vocab(&self) -> usize {
        self.embed_in.weight.dims()[0]
    }

    /// The batch's mean cross-entropy, as FP32 of shape `[1]`. `noise` draws the dropout masks;
    /// without it there is no dropout.
    ///
    /// # Panics
    /// If the sequences are longer than the model's `max_positions`.
    pub fn loss(&self, batch: &TokenBatch, noise: Option<RandomKey>) -> Tensor<1> {
        self.head_loss(self.hidden_states(&batch.inputs, noise), &batch.targets)
    }

    /// FP32 logits, `[samples, positions, vocab]`, with no dropout and outside autodiff. Unlike
    /// [`loss`](Self::loss), this holds them all at once.
    pub fn logits(&self, inputs: &Tensor<2, Int>) -> Tensor<3> {
        let ([samples, positions], model) = (inputs.dims(), self.valid());
        model.project(model.hidden_states(inputs, None)).reshape([samples, positions, self.vocab()])
    }

    /// The FP32 logits of the token that follows `tokens`, of which the model reads as many from
    /// the end as it can.
    ///
    /// # Panics
    /// If `tokens` is empty.
    pub fn next_token_logits(&self, tokens: &[u32]) -> Tensor<1> {
        let window = &tokens[tokens.len().saturating_sub(self.config.max_positions)..];
        let inputs =
            ids_tensor(window.iter().copied(), [1, window.len()], &self.embed_in.weight.device());
        let model = self.valid();
        let last = model.hidden_states(&inputs, None).narrow(0, window.len() - 1, 1);
        model.project(last).reshape([self.vocab()])
    }

    pub(crate) fn context(&self, inputs: &Tensor<2, Int>, noise: Option<RandomKey>) -> Context<'_> {
        let ([_, positions], limit) = (inputs.dims(), self.config.max_positions);
        assert!(positions <= limit, "{positions} positions are more than the model's {limit}");
        Context { config: &self.config, rotary: self.rotary.as_ref(), positions, noise }
    }

    pub(crate) fn embed(&self, inputs: &Tensor<2, Int>, context: Context) -> Tensor<2> {
        let tokens = inputs.shape().num_elements();
        let mut x = self.embed_in.look_up(inputs.clone().reshape([tokens]));
        if let Some(table) = &self.embed_positions {
            let positions = (0..tokens).map(|token| (token % context.positions) as u32);
            x = add(x, table.look_up(ids_tensor(positions, [tokens], &inputs.device())));
        }
        dropout(x, context.dropout(0, Site::Embeddings))
    }

    fn hidden_states(&self, inputs: &Tensor<2, Int>, noise: Option<RandomKey>) -> Tensor<2> {
        let context = self.context(inputs, noise);
        self.layers.iter().fold(self.embed(inputs, context), |x, block| block.forward(x, context))
    }

    fn head(&self) -> Tensor<2> {
        self.embed_out.as_ref().unwrap_or(&self.embed_in).weight.val()
    }

    fn project(&self, x: Tensor<2>) -> Tensor<2> {
        matmul(self.final_layer_norm.forward(x), self.head().transpose(), DType::F32)
    }

    pub(crate) fn head_loss(&self, x: Tensor<2>, targets: &Tensor<2, Int>) -> Tensor<1> {
        let targets = targets.clone().reshape([x.dims()[0]]);
        let mut chunk = LOGITS_PER_CHUNK.div_ceil(self.vocab());
        if is_gpu(&x.device()) {
            // There that pass costs as much as the products. A quarter of the batch keeps the
            // logits in proportion to the other activations.
            chunk = (x.dims()[0] / 4).clamp(chunk, 4 * chunk);
        }
        linear_cross_entropy(self.final_layer_norm.forward(x), self.head(), targets, chunk)
    }
}
