//! Causal self-attention.

use burn::config::Config;
use burn::module::Module;
use burn::tensor::{Device, Tensor};
use lowbit_kernels::{
    AttentionTiles, Dropout, Heads, KeyValueCache, Pieces, RandomKey, Reach, RotaryTable, Scoring,
    causal_attention, linear_map, map_queries_and_keys, rotary, ungroup_heads,
};

use super::rows::over_rows;
use super::{Linear, LinearConfig, Norm, Sequences};
use crate::parallel::TensorGroup;

/// The shape of an [`Attention`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct AttentionConfig {
    /// The width of its input and output.
    pub d_model: usize,
    /// Heads of queries; divides `d_model`, unless `d_head` is given.
    pub n_heads: usize,
    /// Heads of keys and values, if there are fewer; divides `n_heads`.
    pub n_kv_heads: Option<usize>,
    /// The size of a head, if it is not `d_model / n_heads`.
    pub d_head: Option<usize>,
    /// Multiplies q · k in place of 1 / √head size.
    pub score_scale: Option<f64>,
    /// A scaled score becomes cap · tanh(score / cap), as in Gemma 2.
    pub score_cap: Option<f64>,
    /// A position sees itself and at most this many before it.
    pub window: Option<usize>,
    /// Whether scores fall with the distance (ALiBi).
    #[config(default = false)]
    pub alibi: bool,
    /// The share of attention weights that are dropped in training.
    #[config(default = 0.0)]
    pub dropout: f64,
    /// Whether [`init`](Self::init) gives its linear layers biases.
    #[config(default = true)]
    pub bias: bool,
}

impl AttentionConfig {
    /// A freshly initialised layer.
    ///
    /// # Panics
    /// If the heads do not divide as the fields say, or a scale or a cap is not positive.
    pub fn init(&self, device: &Device) -> Attention {
        let linear = |from, to| LinearConfig::new(from, to).with_bias(self.bias).init(device);
        let heads = self.heads();
        let query_key_value = linear(self.d_model, heads.width());
        let dense = linear(heads.queries() * heads.size(), self.d_model);
        self.assemble(query_key_value, None, dense, &TensorGroup::default())
    }

    /// From its layers, which have this rank's shard of the heads. So has any norm, which must be
    /// [`across`](Norm::across) the group unless it goes [by head](Norm::by_head).
    ///
    /// # Panics
    /// As [`init`](Self::init) does, and if the heads do not divide among the ranks.
    pub fn assemble(
        &self,
        query_key_value: Linear,
        qk_layernorm: Option<Norm>,
        dense: Linear,
        group: &TensorGroup,
    ) -> Attention {
        let Self { window, alibi, dropout, .. } = *self;
        let (all, rank, ranks) = (self.heads(), group.rank(), group.size());
        assert!(all.keys().is_multiple_of(ranks), "its heads cannot be split among {ranks} ranks");
        let heads = Heads::new(all.queries() / ranks, all.keys() / ranks, all.size());
        let other_heads = [rank, ranks - 1 - rank].map(|others| others * heads.queries());
        Attention {
            query_key_value: query_key_value.column_parallel(group),
            qk_layernorm,
            q_norm: None,
            k_norm: None,
            dense: dense.row_parallel(group),
            dropout,
            heads,
            scoring: self.scoring(heads),
            reach: Reach { window, alibi, other_heads },
        }
    }

    /// Those of all ranks.
    fn heads(&self) -> Heads {
        let Self { d_model, n_heads, n_kv_heads, d_head, .. } = *self;
        let divides = d_head.is_some() || d_model.is_multiple_of(n_heads);
        assert!(n_heads > 0 && divides, "{d_model} columns are not {n_heads} heads");
        Heads::new(n_heads, n_kv_heads.unwrap_or(n_heads), d_head.unwrap_or(d_model / n_heads))
    }

    fn scoring(&self, heads: Heads) -> Scoring {
        let standard = Scoring::standard(heads.size());
        let scale = self.score_scale.map_or(standard.scale, |scale| scale as f32);
        let scoring = Scoring { scale, cap: self.score_cap.map(|cap| cap as f32) };
        assert!(scoring.is_valid(), "{scoring:?} is not positive and finite");
        scoring
    }
}

/// Causal self-attention that never holds more than a tile of scores, and keeps those in FP32.
#[derive(Module, Debug)]
pub struct Attention {
    /// Its rows are each head's query, key and value in turn; with fewer keys than queries, all
    /// queries, then all keys, then all values.
    pub query_key_value: Linear,
    /// A norm of each token's queries, and of its keys, before they are turned.
    pub qk_layernorm: Option<Norm>,
    /// A norm of each head's query, before it is turned.
    pub q_norm: Option<Norm>,
    /// A norm of each head's key, before it is turned.
    pub k_norm: Option<Norm>,
    /// The output projection.
    pub dense: Linear,
    dropout: f64,
    #[module(skip)]
    heads: Heads,
    #[module(skip)]
    scoring: Scoring,
    #[module(skip)]
    reach: Reach,
}

impl Attention {
    /// Normalises each head's query and each head's key before they are turned, as Qwen3 and Gemma 3
    /// do. Each norm is as wide as one head, and serves all of them, so where ranks divide the heads it
    /// must be [`within`](Norm::within) their group.
    #[must_use]
    pub fn with_head_norms(self, q_norm: Norm, k_norm: Norm) -> Self {
        Self { q_norm: Some(q_norm), k_norm: Some(k_norm), ..self }
    }

    /// Maps `[.., d_model]`, whose rows are the tokens of `sequences`, to the same shape. `noise`
    /// draws the dropout mask; without it there is no dropout.
    pub fn forward<const D: usize>(
        &self,
        input: Tensor<D>,
        sequences: &Sequences,
        noise: Option<RandomKey>,
    ) -> Tensor<D> {
        self.dense.forward(self.mix(input, sequences, noise))
    }

    /// [`forward`](Self::forward) as far as the input of [`dense`](Self::dense), which can then add its
    /// output [onto](Linear::forward_onto) the residual stream.
    pub fn mix<const D: usize>(
        &self,
        input: Tensor<D>,
        sequences: &Sequences,
        noise: Option<RandomKey>,
    ) -> Tensor<D> {
        let dropout = noise.map_or(Dropout::NONE, |key| Dropout::new(self.dropout, key));
        let (placement, tiles) = (sequences.placement(), AttentionTiles::default());
        let (heads, scoring) = (self.mixed_heads(), self.scoring);
        let mix =
            |qkv| causal_attention(qkv, heads, scoring, self.reach, placement, dropout, tiles);
        over_rows(input, |x| self.attend(x, sequences, mix))
    }

    /// A cache for [`mix_cached`](Self::mix_cached) that holds no position yet.
    pub fn empty_cache(&self) -> KeyValueCache {
        KeyValueCache::new(self.mixed_heads(), self.scoring, self.reach)
    }

    /// [`mix`](Self::mix) for tokens that continue what `cache` holds: one sequence, or
    /// several if `sequences` is [`continued`](Sequences::continued). Not differentiable.
    pub fn mix_cached<const D: usize>(
        &self,
        input: Tensor<D>,
        sequences: &Sequences,
        cache: &mut KeyValueCache,
    ) -> Tensor<D> {
        let alone = || Pieces::alone(sequences.positions.clone(), &input.device());
        let pieces = sequences.pieces.clone().unwrap_or_else(alone);
        let turn = |qkv, table| rotary(qkv, self.mixed_heads(), table);
        let mix = |qkv| {
            cache
                .attend(sequences.rotary.iter().fold(qkv, turn).squeeze_dim(0), &pieces)
                .unsqueeze()
        };
        over_rows(input, |x| self.attend(x, sequences, mix))
    }

    /// The heads as attention gets them. The gains of `qk_layernorm` differ by head, so after it no
    /// two queries have the same key.
    fn mixed_heads(&self) -> Heads {
        if self.qk_layernorm.is_some() { self.heads.ungrouped() } else { self.heads }
    }

    /// `mix` takes `[samples, length, width]` of the [mixed heads](Self::mixed_heads), not yet turned.
    fn attend(
        &self,
        x: Tensor<2>,
        sequences: &Sequences,
        mix: impl FnOnce(Tensor<3>) -> Tensor<3>,
    ) -> Tensor<2> {
        let (tokens, length, heads) = (x.dims()[0], sequences.positions.len(), self.mixed_heads());
        let turned = sequences.rotary.as_ref().map_or(0, RotaryTable::dims);
        let mut qkv =
            self.query_key_value.apply(x, None, |bias| self.without_key_offset(bias, turned));
        if self.q_norm.is_some() || self.k_norm.is_some() {
            let apply = |norm: &Option<Norm>, x| norm.iter().fold(x, |x, norm| norm.forward(x));
            qkv = map_queries_and_keys(
                qkv,
                self.heads,
                |q| apply(&self.q_norm, q),
                |k| apply(&self.k_norm, k),
            );
        }
        if let Some(norm) = &self.qk_layernorm {
            qkv = normalize_queries_and_keys(ungroup_heads(qkv, self.heads), heads.queries(), norm);
        }
        let qkv = qkv.reshape([tokens / length, length, heads.width()]);
        mix(qkv).reshape([tokens, heads.queries() * heads.size()])
    }

    /// Where keys are neither turned nor normalised, their bias adds the same to all scores of a
    /// query, and softmax cancels it unless a cap comes between. Left in, it would cost 16-bit keys
    /// their digits: Pythia's reaches 66, against queries of 1,000.
    fn without_key_offset(&self, bias: Tensor<1>, turned: usize) -> Tensor<1> {
        let (heads, is_normalized) =
            (self.heads, self.qk_layernorm.is_some() || self.k_norm.is_some());
        if is_normalized || self.scoring.cap.is_some() || turned == heads.size() {
            return bias;
        }
        let (width, pitch, [_, first_key, _]) = (heads.width(), heads.pitch(), heads.columns(0));
        let (row, column) = (first_key / pitch, first_key % pitch);
        let offset = [row..row + heads.keys(), column + turned..column + heads.size()];
        let clear = move |x: Tensor<1>| {
            x.reshape([width / pitch, pitch]).slice_fill(offset, 0.0).reshape([width])
        };
        linear_map(bias, clear.clone(), clear)
    }
}

/// A token's queries are one row for the norm, and its keys another.
fn normalize_queries_and_keys(qkv: Tensor<2>, heads: usize, norm: &Norm) -> Tensor<2> {
    let [tokens, width] = qkv.dims();
    let (hidden, size) = (width / 3, width / 3 / heads);
    let parts = qkv.reshape([tokens, heads, 3, size]);
    let rows = parts.clone().narrow(2, 0, 2).swap_dims(1, 2).reshape([2 * tokens, hidden]);
    let normalized = norm.forward(rows).reshape([tokens, 2, heads, size]).swap_dims(1, 2);
    Tensor::cat(vec![normalized, parts.narrow(2, 2, 1)], 2).reshape([tokens, width])
}
