//! A block's self-attention.

use burn::module::Module;
use burn::tensor::Tensor;
use lowbit_kernels::{
    AttentionTiles, KeyValueCache, Reach, causal_attention, dropout, linear_map, ungroup_heads,
};
use neox_config::{Model, Positions};

use crate::context::{Context, Site};
use crate::init::Initializer;
use crate::layers::Norm;
use crate::linear::Linear;
use crate::parts::Parts;

#[derive(Module, Debug)]
pub(crate) struct Attention {
    /// Its rows are each head's query, key and value in turn; with fewer keys than queries, all
    /// queries, then all keys, then all values.
    pub query_key_value: Linear,
    qk_layernorm: Option<Norm>,
    pub dense: Linear,
}

fn reach(config: &Model, parts: &Parts) -> Reach {
    let others = [parts.index(), parts.count() - 1 - parts.index()];
    let other_heads = others.map(|ranks| ranks * config.heads / parts.count());
    Reach { window: config.window, alibi: config.positions == Positions::Alibi, other_heads }
}

impl Attention {
    pub fn new(config: &Model, initializer: &mut Initializer) -> Self {
        let &Model { hidden, heads, attention_bias: bias, .. } = config;
        let shape = [hidden, config.qkv_width()];
        Self {
            query_key_value: Linear::new(shape, bias, config.init, initializer),
            qk_layernorm: config.qk_norm.then(|| {
                Norm::new(config.norm, hidden, config.norm_epsilon, initializer).over_heads(heads)
            }),
            dense: Linear::new([hidden, hidden], bias, config.output_init, initializer),
        }
    }

    pub fn empty_cache(config: &Model, parts: &Parts) -> KeyValueCache {
        // The norm's gains differ by head, so after it no two heads have the same key.
        let sharing = if config.qk_norm { 1 } else { config.heads / config.kv_heads };
        KeyValueCache::new(reach(config, parts), sharing)
    }

    /// With a `cache`, `x` continues the sequence that it holds. Of a split model, this gives one
    /// rank's part of the output.
    pub fn forward(
        &self,
        x: Tensor<2>,
        layer: usize,
        context: Context,
        cache: Option<&mut KeyValueCache>,
    ) -> Tensor<2> {
        let (Context { config, parts, sequences, .. }, tokens) = (context, x.dims()[0]);
        let [hidden, heads, kv_heads] =
            [config.hidden, config.heads, config.kv_heads].map(|all| all / parts.count());
        let mut qkv = (self.query_key_value)
            .forward_mapping_bias(x, |bias| without_key_offset(bias, config, heads, kv_heads));
        if kv_heads < heads {
            qkv = ungroup_heads(qkv, heads, kv_heads);
        }
        if let Some(norm) = &self.qk_layernorm {
            qkv = normalize_queries_and_keys(qkv, heads, norm);
        }
        let shape = [tokens / sequences.length, sequences.length, heads, 3 * hidden / heads];
        let qkv = sequences.rotate(qkv.reshape(shape));
        let mixed = match cache {
            Some(cache) => cache.attend(qkv),
            None => {
                let noise = context.dropout(layer, Site::AttentionWeights);
                let (reach, boundaries) = (reach(config, parts), sequences.boundaries.as_ref());
                causal_attention(qkv, reach, boundaries, noise, AttentionTiles::default())
            }
        };
        dropout(
            self.dense.forward_part(mixed.reshape([tokens, hidden]), parts),
            context.dropout(layer, Site::AttentionOutput),
        )
    }
}

/// Where keys are neither turned nor normalised, their bias adds the same to all scores of a query,
/// and softmax cancels it. Left in, it would cost 16-bit keys their digits: Pythia's reaches 66,
/// against queries of 1,000.
fn without_key_offset(bias: Tensor<1>, config: &Model, heads: usize, kv_heads: usize) -> Tensor<1> {
    let (size, [width]) = (config.hidden / config.heads, bias.dims());
    let turned = match config.positions {
        Positions::Rotary { dims, .. } => dims,
        _ => 0,
    };
    if config.qk_norm || turned == size {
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

/// A token's queries are one row for the norm, and its keys another.
fn normalize_queries_and_keys(qkv: Tensor<2>, heads: usize, norm: &Norm) -> Tensor<2> {
    let [tokens, width] = qkv.dims();
    let (hidden, size) = (width / 3, width / 3 / heads);
    let parts = qkv.reshape([tokens, heads, 3, size]);
    let rows = parts.clone().narrow(2, 0, 2).swap_dims(1, 2).reshape([2 * tokens, hidden]);
    let normalized = norm.forward(rows).reshape([tokens, 2, heads, size]).swap_dims(1, 2);
    Tensor::cat(vec![normalized, parts.narrow(2, 2, 1)], 2).reshape([tokens, width])
}
