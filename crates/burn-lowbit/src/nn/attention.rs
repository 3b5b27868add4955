//! Causal self-attention.

use burn::config::Config;
use burn::module::Module;
use burn::tensor::{Device, Tensor};
use lowbit_kernels::{
    AttentionTiles, Dropout, KeyValueCache, RandomKey, Reach, RotaryTable, causal_attention,
    linear_map, ungroup_heads,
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
    /// Heads of queries; divides `d_model`.
    pub n_heads: usize,
    /// Heads of keys and values, if there are fewer; divides `n_heads`.
    pub n_kv_heads: Option<usize>,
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
    /// If the heads do not divide as the fields say.
    pub fn init(&self, device: &Device) -> Attention {
        let linear =
            |width| LinearConfig::new(self.d_model, width).with_bias(self.bias).init(device);
        let heads = self.n_heads + 2 * self.n_kv_heads.unwrap_or(self.n_heads);
        let query_key_value = linear(self.d_model / self.n_heads * heads);
        self.assemble(query_key_value, None, linear(self.d_model), &TensorGroup::default())
    }

    /// From its layers, which have this rank's shard of the heads.
    ///
    /// # Panics
    /// If the heads do not divide among the ranks, or several ranks would share a norm.
    pub fn assemble(
        &self,
        query_key_value: Linear,
        qk_layernorm: Option<Norm>,
        dense: Linear,
        group: &TensorGroup,
    ) -> Attention {
        let Self { d_model, n_heads, window, alibi, dropout, .. } = *self;
        let (kv_heads, rank, ranks) =
            (self.n_kv_heads.unwrap_or(n_heads), group.rank(), group.size());
        let divides = d_model.is_multiple_of(n_heads) && n_heads.is_multiple_of(kv_heads);
        assert!(divides, "{d_model} columns are not {n_heads} heads in {kv_heads} groups");
        let splits = kv_heads.is_multiple_of(ranks) && (ranks == 1 || qk_layernorm.is_none());
        assert!(splits, "its heads cannot be split among {ranks} ranks");
        let [heads, kv_heads] = [n_heads, kv_heads].map(|all| all / ranks);
        let reach =
            Reach { window, alibi, other_heads: [rank, ranks - 1 - rank].map(|n| n * heads) };
        let (dense, head_size) = (dense.row_parallel(group), d_model / n_heads);
        Attention {
            query_key_value,
            qk_layernorm,
            dense,
            heads,
            kv_heads,
            head_size,
            rank,
            dropout,
            reach,
        }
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
    /// The output projection.
    pub dense: Linear,
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    rank: usize,
    dropout: f64,
    #[module(skip)]
    reach: Reach,
}

impl Attention {
    /// Maps `[.., d_model]`, whose rows are the tokens of `sequences`, to the same shape. `noise`
    /// draws the dropout mask; without it there is no dropout.
    pub fn forward<const D: usize>(
        &self,
        input: Tensor<D>,
        sequences: &Sequences,
        noise: Option<RandomKey>,
    ) -> Tensor<D> {
        // Other ranks have other heads, and so other masks.
        let noise = noise.map(|key| if self.rank > 0 { key.child(self.rank as u64) } else { key });
        let dropout = noise.map_or(Dropout::NONE, |key| Dropout::new(self.dropout, key));
        let (boundaries, tiles) = (sequences.boundaries.as_ref(), AttentionTiles::default());
        let mix = |qkv| causal_attention(qkv, self.reach, boundaries, dropout, tiles);
        over_rows(input, |x| self.attend(x, sequences, mix))
    }

    /// A cache for [`decode`](Self::decode) that holds no position yet.
    pub fn empty_cache(&self) -> KeyValueCache {
        // The norm's gains differ by head, so after it no two heads have the same key.
        let sharing = if self.qk_layernorm.is_some() { 1 } else { self.heads / self.kv_heads };
        KeyValueCache::new(self.reach, sharing)
    }

    /// [`forward`](Self::forward) for tokens that continue the one sequence in `cache`. Not
    /// differentiable.
    pub fn decode<const D: usize>(
        &self,
        input: Tensor<D>,
        sequences: &Sequences,
        cache: &mut KeyValueCache,
    ) -> Tensor<D> {
        over_rows(input, |x| self.attend(x, sequences, |qkv| cache.attend(qkv)))
    }

    fn attend(
        &self,
        x: Tensor<2>,
        sequences: &Sequences,
        mix: impl FnOnce(Tensor<4>) -> Tensor<4>,
    ) -> Tensor<2> {
        let Self { heads, kv_heads, head_size, .. } = *self;
        let (tokens, length) = (x.dims()[0], sequences.positions.len());
        let turned = sequences.rotary.as_ref().map_or(0, RotaryTable::dims);
        let mut qkv = self.query_key_value.apply(x, |bias| self.without_key_offset(bias, turned));
        if kv_heads < heads {
            qkv = ungroup_heads(qkv, heads, kv_heads);
        }
        if let Some(norm) = &self.qk_layernorm {
            qkv = normalize_queries_and_keys(qkv, heads, norm);
        }
        let qkv = sequences.rotate(qkv.reshape([tokens / length, length, heads, 3 * head_size]));
        self.dense.forward(mix(qkv).reshape([tokens, heads * head_size]))
    }

    /// Where keys are neither turned nor normalised, their bias adds the same to all scores of a
    /// query, and softmax cancels it. Left in, it would cost 16-bit keys their digits: Pythia's
    /// reaches 66, against queries of 1,000.
    fn without_key_offset(&self, bias: Tensor<1>, turned: usize) -> Tensor<1> {
        let (&Self { heads, kv_heads, head_size: size, .. }, [width]) = (self, bias.dims());
        if self.qk_layernorm.is_some() || turned == size {
            return bias;
        }
        let (shape, offset) = if kv_heads < heads {
            ([width / size, size], [heads..heads + kv_heads, turned..size])
        } else {
            ([heads, 3 * size], [0..heads, size + turned..2 * size])
        };
        let clear = move |x: Tensor<1>| x.reshape(shape).slice_fill(offset, 0.0).reshape([width]);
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
