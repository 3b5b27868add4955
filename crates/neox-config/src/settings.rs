//! A [`Model`] as the keys that would describe it. Resuming, fine-tuning and the check of a stored
//! model all go by this one list.

use serde_json::{Value, json};

use crate::{Activation, Model, Norm, Positions};

/// Each name's function, and whether it is a gate.
pub(crate) const ACTIVATIONS: &[(&str, (Activation, bool))] = &[
    ("gelu", (Activation::Gelu, false)),
    ("relu", (Activation::Relu, false)),
    ("softsign", (Activation::Softsign, false)),
    ("silu", (Activation::Silu, false)),
    ("swish", (Activation::Silu, false)),
    ("mish", (Activation::Mish, false)),
    ("geglu", (Activation::Gelu, true)),
    ("reglu", (Activation::Relu, true)),
    ("swiglu", (Activation::Silu, true)),
    ("glu", (Activation::Sigmoid, true)),
    ("bilinear", (Activation::Identity, true)),
];

pub(crate) const NORMS: &[(&str, Norm)] = &[
    ("layernorm", Norm::Layer { bias: true }),
    ("non_parametric_layernorm", Norm::NonParametric),
    ("rmsnorm", Norm::Rms),
    ("scalenorm", Norm::Scale),
];

impl Norm {
    /// The key of its epsilon, and that key's default.
    pub(crate) fn epsilon_key(self) -> (&'static str, f64) {
        match self {
            Self::Layer { .. } | Self::NonParametric => ("layernorm_epsilon", 1e-5),
            Self::Rms => ("rms_norm_epsilon", 1e-8),
            Self::Scale => ("scalenorm_epsilon", 1e-8),
        }
    }
}

/// A setting in which two models differ.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    /// The key that decides it.
    pub key: &'static str,
    /// Its value for the first model, or `none`.
    pub ours: String,
    /// Its value for the other.
    pub theirs: String,
}

impl Model {
    /// The first setting that would give this model's weights another meaning in `other`.
    /// Dropout, initialisation and the vocabulary's padding are not such settings.
    pub fn difference(&self, other: &Self) -> Option<Difference> {
        let show = |value: Value| match value {
            Value::Null => "none".to_owned(),
            Value::String(name) => name,
            value => value.to_string(),
        };
        let mut pairs = self.settings().into_iter().zip(other.settings());
        let ((key, ours), (_, theirs)) = pairs.find(|(ours, theirs)| ours != theirs)?;
        Some(Difference { key, ours: show(ours), theirs: show(theirs) })
    }

    /// A key comes after those that decide whether it applies; where it does not, it is null.
    pub(crate) fn settings(&self) -> Vec<(&'static str, Value)> {
        // No `..`, so that a new field cannot be left out.
        let Self {
            layers,
            hidden,
            heads,
            kv_heads,
            window,
            qk_norm,
            attention_bias,
            mlp_bias,
            intermediate,
            max_positions,
            positions,
            stable_tokens,
            stable_positions,
            parallel_residual,
            shared_norm,
            tied_head,
            activation,
            gated,
            norm,
            norm_epsilon,
            vocab_multiple: _,
            hidden_dropout: _,
            attention_dropout: _,
            init: _,
            output_init: _,
            // These have no keys, and are always those of the model that a run starts from.
            head_size: _,
            head_norms: _,
            only_qkv_bias: _,
            post_norms: _,
            gains_from_one: _,
            scaled_embeddings: _,
            global_layers: _,
            rope_scaling: _,
            window_rope: _,
            score_scale: _,
            score_cap: _,
            logit_cap: _,
            family: _,
        } = *self;
        let (pos_emb, rotary) = match positions {
            Positions::None => ("none", None),
            Positions::Learned => ("learned", None),
            Positions::Sinusoidal => ("sinusoidal", None),
            Positions::Alibi => ("alibi", None),
            Positions::Rotary { dims, base } => {
                let head_size = self.head_size.map_or(hidden as f64 / heads as f64, |it| it as f64);
                ("rotary", Some((share(dims, head_size), base)))
            }
        };
        let tanh = activation == Activation::GeluTanh;
        let function = if tanh { Activation::Gelu } else { activation };
        let (norm_kind, norm_bias) = match norm {
            Norm::Layer { bias } => (Norm::Layer { bias: true }, Some(bias)),
            other => (other, None),
        };
        vec![
            ("num_layers", json!(layers)),
            ("hidden_size", json!(hidden)),
            ("num_attention_heads", json!(heads)),
            ("num_kv_heads", json!(kv_heads)),
            ("sliding_window_width", json!(window)),
            ("use_qk_layernorm", json!(qk_norm)),
            ("use_bias_in_attn_linear", json!(attention_bias)),
            ("use_bias_in_mlp", json!(mlp_bias)),
            ("activation", name(ACTIVATIONS, (function, gated))),
            ("bias_gelu_fusion", json!(tanh)),
            ("intermediate_size", json!(intermediate.saturating_mul(if gated { 3 } else { 1 }))),
            ("max_position_embeddings", json!(max_positions)),
            ("pos_emb", json!(pos_emb)),
            ("rotary_pct", json!(rotary.map(|(share, _)| share))),
            ("rotary_emb_base", json!(rotary.map(|(_, base)| base))),
            ("gpt_j_residual", json!(parallel_residual)),
            ("gpt_j_tied", json!(shared_norm)),
            ("no_weight_tying", json!(!tied_head)),
            ("norm", name(NORMS, norm_kind)),
            ("use_bias_in_norms", json!(norm_bias)),
            (norm.epsilon_key().0, json!(norm_epsilon)),
            ("quantization.stable_embedding", json!(stable_tokens)),
            ("use_bnb_optimizer", json!(stable_positions)),
        ]
    }
}

/// A choice that no key can make is spelt out, so that it is refused and not taken for a default.
fn name<T: PartialEq + std::fmt::Debug>(names: &[(&str, T)], choice: T) -> Value {
    match names.iter().find(|(_, named)| *named == choice) {
        Some((name, _)) => json!(name),
        None => json!(format!("{choice:?}")),
    }
}

/// The share of a head that rounds down to `dims`, as `rotary_pct` is.
fn share(dims: usize, head_size: f64) -> f64 {
    let share = dims as f64 / head_size;
    if head_size * share < dims as f64 { share.next_up() } else { share }
}
