//! What one of llama.cpp's architectures computes, and the settings that a file gives it.

use neox_config::{Activation, Model, Norm, Part, Positions, Rope, RopeScaling};

use super::metadata::Metadata;
use crate::{Error, Result};

/// llama.cpp aborts on a model with more.
const MAX_LAYERS: usize = 512;
/// The ends of YaRN's blend, for which llama.cpp reads no key.
const YARN_TURNS: [f64; 2] = [1.0, 32.0];

/// llama.cpp's code for a family. It fixes much that transformers reads from a config.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Architecture {
    /// As in `general.architecture`.
    pub name: &'static str,
    /// Each linear layer of a block, with its outputs in order.
    pub linears: &'static [(&'static str, &'static [Part])],
    /// Its GELU is the tanh form, which stands for the exact one too.
    pub activation: Activation,
    /// Whether it turns neighbouring dimensions of a head together, and not the two halves.
    pub turns_neighbours: bool,
    /// Whether it can turn only some of a head's dimensions.
    pub partial_rotary: bool,
    /// Whether it takes a tensor that slows each pair of dimensions, as Llama 3 needs.
    pub rope_factors: bool,
    /// Whether the heads together may be wider or narrower than the model.
    pub own_head_size: bool,
    /// Whether the attention's second linear may have a bias.
    pub output_bias: bool,
    /// An output projection apart from the token table.
    pub head: Has,
    /// Whether Q8_0 is too coarse for that projection.
    pub delicate_head: bool,
    /// Blocks have a window, but for the last of every so many. With `None`, none has.
    pub window_period: Option<usize>,
    /// Whether those blocks have a rotary base of their own, and no scaling.
    pub window_base: bool,
    /// A soft cap on attention scores.
    pub score_cap: Has,
    /// A soft cap on the logits.
    pub logit_cap: Has,
    /// With this many blocks, it scales scores by `hidden / heads` in place of the head size.
    pub wide_scale_depth: Option<usize>,
}

/// Whether an architecture has some part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Has {
    Never,
    IfGiven,
    Always,
}

impl Architecture {
    /// What most families share.
    pub(crate) const USUAL: Self = Self {
        name: "",
        linears: &[
            ("attn_q", &[Part::Queries]),
            ("attn_k", &[Part::Keys]),
            ("attn_v", &[Part::Values]),
            ("attn_output", &[Part::AttentionOutput]),
            ("ffn_gate", &[Part::Gate]),
            ("ffn_up", &[Part::Up]),
            ("ffn_down", &[Part::Down]),
        ],
        activation: Activation::Silu,
        turns_neighbours: false,
        partial_rotary: false,
        rope_factors: false,
        own_head_size: false,
        output_bias: false,
        head: Has::IfGiven,
        delicate_head: false,
        window_period: None,
        window_base: false,
        score_cap: Has::Never,
        logit_cap: Has::Never,
        wide_scale_depth: None,
    };

    /// The `linears` of a family that has queries, keys and values in one layer, and no gates.
    pub(crate) const FUSED: &[(&str, &[Part])] = &[
        ("attn_qkv", &[Part::Queries, Part::Keys, Part::Values]),
        ("attn_output", &[Part::AttentionOutput]),
        ("ffn_up", &[Part::Up]),
        ("ffn_down", &[Part::Down]),
    ];

    /// Names all that it would compute differently from `model`, which must be of its family.
    pub(super) fn check(&self, model: &Model) -> Result<()> {
        let form = |activation| match activation {
            Activation::Gelu => Activation::GeluTanh,
            other => other,
        };
        let activation = format!("{:?} activation", model.activation).to_lowercase();
        let size = match self.wide_scale_depth == Some(model.layers) {
            true => model.hidden / model.heads,
            false => model.head_size(),
        };
        let scale = model.score_scale.unwrap_or((model.head_size() as f64).sqrt().recip());
        let is_partial = model.rope().is_some() && model.rotary_dims() != model.head_size();
        let (is_llama3, is_odd_yarn) = match model.rope_scaling {
            Some(RopeScaling::Yarn { factor, turns, truncate, magnitude, .. }) => {
                let is_usual = is_close(magnitude, 1.0 + 0.1 * factor.max(1.0).ln());
                (false, !(is_usual && truncate && turns == YARN_TURNS))
            }
            other => (matches!(other, Some(RopeScaling::Llama3 { .. })), false),
        };
        let has_output_bias = model.attention_bias && !model.only_qkv_bias;
        let (has_score_cap, has_logit_cap) = (model.score_cap.is_some(), model.logit_cap.is_some());
        let obstacles = [
            (model.layers > MAX_LAYERS, "room for more than 512 layers"),
            (u32::try_from(model.max_positions).is_err(), "room for 2^32 positions"),
            (form(model.activation) != form(self.activation), activation.as_str()),
            (is_partial && !self.partial_rotary, "rotary positions on a part of each head"),
            (is_llama3 && !self.rope_factors, "RoPE scaling of type llama3"),
            (
                is_odd_yarn,
                "YaRN with other than the default betas, truncation and attention factor",
            ),
            (model.attention_width() != model.hidden && !self.own_head_size, "such `head_dim`"),
            (has_output_bias && !self.output_bias, "bias on the attention's output"),
            (!model.tied_head && self.head == Has::Never, "head apart from the token table"),
            (!self.has_windows_of(model), "such pattern of windows (`layer_types`), or their RoPE"),
            (!is_close(scale, (size as f64).sqrt().recip()), "such scale of attention scores"),
            (has_score_cap && self.score_cap == Has::Never, "soft cap on attention scores"),
            (!has_score_cap && self.score_cap == Has::Always, "attention without a soft cap"),
            (has_logit_cap && self.logit_cap == Has::Never, "soft cap on logits"),
            (!has_logit_cap && self.logit_cap == Has::Always, "logits without a soft cap"),
        ];
        let present = obstacles.iter().filter(|(present, _)| *present);
        let lacking: Vec<_> = present.map(|(_, name)| name.to_string()).collect();
        if lacking.is_empty() { Ok(()) } else { Err(Error::NotInLlamaCpp(lacking)) }
    }

    /// Whether each block sees as far and turns as in `model`, within the [`context`](Self::context).
    fn has_windows_of(&self, model: &Model) -> bool {
        let (context, windowed) = (self.context(model), model.window_rope.or(model.rope()));
        let own_windowed = match self.window_base {
            true => windowed.map(|rope| Rope { scaling: None, ..rope }),
            false => model.rope(),
        };
        (0..model.layers).all(|block| {
            let wanted = match model.window_of(block) {
                Some(_) => (span(model).min(context), windowed),
                None => (context, model.rope()),
            };
            wanted
                == match self.window_period.is_some_and(|period| (block + 1) % period != 0) {
                    true => (span(model), own_windowed),
                    false => (context, model.rope()),
                }
        })
    }

    /// The longest text that it computes as `model` does. Without windows, that is one window.
    pub(super) fn context(&self, model: &Model) -> usize {
        let has_window = (0..model.layers).any(|block| model.window_of(block).is_some());
        if has_window && self.window_period.is_none() { span(model) } else { model.max_positions }
    }

    pub(super) fn describe(&self, model: &Model, vocab: usize, metadata: &mut Metadata) {
        metadata.add("general.architecture", self.name);
        let key = |key: &str| format!("{}.{key}", self.name);
        let has_table = model.positions == Positions::Learned;
        let (scaling, factor, original_positions) = match model.rope_scaling {
            Some(RopeScaling::Linear { factor }) => (Some("linear"), Some(factor), None),
            Some(RopeScaling::Yarn { factor, original_positions, .. }) => {
                (Some("yarn"), Some(factor), Some(original_positions))
            }
            Some(RopeScaling::Llama3 { .. }) | None => (None, None, None),
        };
        let counts = [
            ("vocab_size", Some(vocab)),
            ("context_length", Some(self.context(model))),
            ("embedding_length", Some(model.hidden)),
            ("block_count", Some(model.layers)),
            ("feed_forward_length", Some(model.intermediate)),
            ("attention.head_count", Some(model.heads)),
            ("attention.head_count_kv", Some(model.kv_heads)),
            ("attention.key_length", Some(model.head_size())),
            ("attention.value_length", Some(model.head_size())),
            ("attention.sliding_window", self.window_period.map(|_| span(model))),
            ("rope.dimension_count", (!has_table).then(|| model.rotary_dims())),
            ("rope.scaling.original_context_length", original_positions),
        ];
        for (name, count) in counts {
            count.into_iter().for_each(|count| metadata.add(&key(name), count as u32));
        }

        let is_rms = model.norm == Norm::Rms;
        let window_base = model.window_rope.or(model.rope()).filter(|_| self.window_base);
        let numbers = [
            ("attention.layer_norm_epsilon", (!is_rms).then_some(model.norm_epsilon)),
            ("attention.layer_norm_rms_epsilon", is_rms.then_some(model.norm_epsilon)),
            ("rope.freq_base", model.rope().map(|rope| rope.base)),
            ("rope.freq_base_swa", window_base.map(|rope| rope.base)),
            // Ollama's name for the same.
            ("rope.local.freq_base", window_base.map(|rope| rope.base)),
            ("rope.scaling.factor", factor),
            ("attn_logit_softcapping", model.score_cap),
            ("final_logit_softcapping", model.logit_cap),
        ];
        for (name, number) in numbers {
            number.into_iter().for_each(|number| metadata.add(&key(name), number as f32));
        }
        scaling.into_iter().for_each(|kind| metadata.add(&key("rope.scaling.type"), kind));
        metadata.add(&key("use_parallel_residual"), model.parallel_residual);
    }
}

/// The positions that a window holds, the newest among them.
fn span(model: &Model) -> usize {
    model.window.map_or(usize::MAX, |window| window.saturating_add(1)).min(model.max_positions)
}

/// Whether the two are about the same FP32 number.
fn is_close(one: f64, other: f64) -> bool {
    (one / other - 1.0).abs() < 1e-6
}
