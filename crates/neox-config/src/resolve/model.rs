//! The network's shape and initialisation.

use serde_json::Value;

use super::batch::Parallelism;
use crate::reader::{Bounds, MAX_SIZE, Reader, as_whole, choose};
use crate::yaml::quote;
use crate::{Activation, Config, Error, Init, Model, Norm, Positions};

/// Leaves room to count the bytes of weights, gradients and state in 64 bits.
const MAX_PARAMETERS: u128 = 1 << 56;

pub(super) fn read(keys: &mut Reader, parallelism: &Parallelism) -> Result<Model, Error> {
    let layers = keys.required_size("num_layers")?;
    let hidden = keys.required_size("hidden_size")?;
    let heads = heads(keys, hidden)?;
    // `check_layer_kinds` has seen to its value.
    keys.value("attention_config");
    let positions = positions(keys, hidden, heads)?;
    let (activation, gated) = activation(keys)?;
    let (norm, norm_epsilon) = norm(keys)?;
    let parallel_residual = keys.flag("gpt_j_residual")?;
    let model = Model {
        layers,
        hidden,
        heads,
        kv_heads: kv_heads(keys, heads)?,
        window: keys.size("sliding_window_width")?,
        qk_norm: keys.flag("use_qk_layernorm")?,
        attention_bias: on_by_default(keys, "use_bias_in_attn_linear")?,
        mlp_bias: on_by_default(keys, "use_bias_in_mlp")?,
        intermediate: intermediate(keys, hidden, gated)?,
        max_positions: keys.required_size("max_position_embeddings")?,
        vocab_multiple: vocab_multiple(keys, parallelism)?,
        positions,
        stable_tokens: keys.flag("quantization.stable_embedding")?,
        stable_positions: positions == Positions::Learned && keys.flag("use_bnb_optimizer")?,
        parallel_residual,
        shared_norm: keys.effective_if(parallel_residual, |keys| keys.flag("gpt_j_tied"))?
            && parallel_residual,
        tied_head: !keys.flag("no_weight_tying")?,
        activation,
        gated,
        norm,
        norm_epsilon,
        hidden_dropout: keys.number("hidden_dropout", Bounds::BelowOne)?.unwrap_or(0.0),
        attention_dropout: keys.number("attention_dropout", Bounds::BelowOne)?.unwrap_or(0.0),
        init: init(keys, "init_method", Method::Normal, layers, hidden)?,
        output_init: init(keys, "output_layer_init_method", Method::ScaledNormal, layers, hidden)?,
    };
    let per_layer = hidden as u128 * (4 * hidden as u128 + 3 * model.intermediate as u128);
    if layers as u128 * per_layer > MAX_PARAMETERS {
        let problem =
            format!("{layers} layers of this width hold more parameters than can be addressed");
        return Err(keys.error("hidden_size", problem));
    }
    Ok(model)
}

/// Accepts `global` and `flash` layers, as `[[kinds], repeats]` groups or as a flat list.
///
/// Both are the same maths, so the repeats need not add up to `num_layers`, and a model can be
/// shrunk by that key alone.
pub(super) fn check_layer_kinds(config: &Config) -> Result<(), Error> {
    const KEY: &str = "attention_config";
    let Some(value) = config.get(KEY) else {
        return Ok(());
    };
    let kinds = layer_kinds(value).ok_or_else(|| {
        let example = r#"[[["global"], "all"]]"#;
        config.error(KEY, format!("expected a list such as {example}, found {}", quote(value)))
    })?;
    kinds
        .into_iter()
        .try_for_each(|kind| choose(kind, &[("global", ()), ("flash", ())]))
        .map_err(|problem| config.error(KEY, problem))
}

fn layer_kinds(value: &Value) -> Option<Vec<&Value>> {
    let mut kinds = Vec::new();
    for item in value.as_array()? {
        match item.as_array().map(Vec::as_slice) {
            None => kinds.push(item),
            Some([Value::Array(pattern), repeats])
                if repeats == "all" || as_whole(repeats).is_some() =>
            {
                kinds.extend(pattern);
            }
            Some(_) => return None,
        }
    }
    (!kinds.is_empty()).then_some(kinds)
}

fn heads(keys: &mut Reader, hidden: usize) -> Result<usize, Error> {
    let heads = keys.required_size("num_attention_heads")?;
    if !hidden.is_multiple_of(heads) {
        let problem =
            format!("{heads} does not divide {hidden}, from {}", keys.config.origin("hidden_size"));
        return Err(keys.error("num_attention_heads", problem));
    }
    Ok(heads)
}

fn kv_heads(keys: &mut Reader, heads: usize) -> Result<usize, Error> {
    let kv_heads = keys.size("num_kv_heads")?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        let origin = keys.config.origin("num_attention_heads");
        return Err(keys
            .error("num_kv_heads", format!("{kv_heads} does not divide {heads}, from {origin}")));
    }
    Ok(kv_heads)
}

fn on_by_default(keys: &mut Reader, key: &str) -> Result<bool, Error> {
    Ok(keys.parse(key, "true or false", Value::as_bool)?.unwrap_or(true))
}

/// Each name's function, and whether it is a gate.
const ACTIVATIONS: &[(&str, (Activation, bool))] = &[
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

fn activation(keys: &mut Reader) -> Result<(Activation, bool), Error> {
    Ok(match keys.choice("activation", ACTIVATIONS)?.unwrap_or((Activation::Gelu, false)) {
        (Activation::Gelu, false) if keys.flag("bias_gelu_fusion")? => {
            (Activation::GeluTanh, false)
        }
        other => other,
    })
}

const NORMS: &[(&str, Norm)] = &[
    ("layernorm", Norm::Layer { bias: true }),
    ("non_parametric_layernorm", Norm::NonParametric),
    ("rmsnorm", Norm::Rms),
    ("scalenorm", Norm::Scale),
];

fn norm(keys: &mut Reader) -> Result<(Norm, f64), Error> {
    let mut norm = keys.choice("norm", NORMS)?.unwrap_or(Norm::Layer { bias: true });
    if let Norm::Layer { bias } = &mut norm {
        *bias = on_by_default(keys, "use_bias_in_norms")?;
    }
    let (key, default) = match norm {
        Norm::Layer { .. } | Norm::NonParametric => ("layernorm_epsilon", 1e-5),
        Norm::Rms => ("rms_norm_epsilon", 1e-8),
        Norm::Scale => ("scalenorm_epsilon", 1e-8),
    };
    Ok((norm, keys.number(key, Bounds::Positive)?.unwrap_or(default)))
}

fn intermediate(keys: &mut Reader, hidden: usize, gated: bool) -> Result<usize, Error> {
    let size = keys.size("intermediate_size")?;
    let factor = keys.number("expansion_factor", Bounds::Positive)?;
    let (key, width) = match (size, factor) {
        (Some(_), Some(_)) => {
            let problem =
                format!("cannot be combined with {}", keys.config.origin("intermediate_size"));
            return Err(keys.error("expansion_factor", problem));
        }
        (Some(size), None) => ("intermediate_size", size as u64),
        (None, Some(factor)) => ("expansion_factor", (factor * hidden as f64) as u64),
        (None, None) => ("hidden_size", 4 * hidden as u64),
    };
    // Upstream gives a gated MLP's first linear two thirds of the width, and half of that is gates.
    let width = if gated { width / 3 } else { width };
    let multiple = keys.size("mlp_multiple_of")?.unwrap_or(1);
    match width.checked_next_multiple_of(multiple as u64) {
        Some(width @ 1..=MAX_SIZE) => Ok(width as usize),
        _ => Err(keys.error(key, format!("gives an MLP width outside 1 to {MAX_SIZE}"))),
    }
}

fn vocab_multiple(keys: &mut Reader, parallelism: &Parallelism) -> Result<usize, Error> {
    const KEY: &str = "make_vocab_size_divisible_by";
    let multiple = keys.size(KEY)?.unwrap_or(128) as u64 * parallelism.model;
    if multiple > MAX_SIZE {
        let problem = format!(
            "times {} gives {multiple}, which is above {MAX_SIZE}",
            keys.config.origin("model_parallel_size")
        );
        return Err(keys.error(KEY, problem));
    }
    Ok(multiple as usize)
}

fn positions(keys: &mut Reader, hidden: usize, heads: usize) -> Result<Positions, Error> {
    #[derive(Clone, Copy)]
    enum Kind {
        Learned,
        Rotary,
        Sinusoidal,
        Alibi,
        None,
    }
    let kinds = [
        ("learned", Kind::Learned),
        ("rotary", Kind::Rotary),
        ("sinusoidal", Kind::Sinusoidal),
        ("alibi", Kind::Alibi),
        ("none", Kind::None),
    ];
    match keys.choice("pos_emb", &kinds)?.unwrap_or(Kind::Learned) {
        Kind::Learned => Ok(Positions::Learned),
        Kind::Rotary => rotary(keys, hidden / heads),
        Kind::Sinusoidal if !hidden.is_multiple_of(2) => {
            let origin = keys.config.origin("hidden_size");
            Err(keys.error(
                "pos_emb",
                format!("sinusoidal positions need an even width, and {origin} is {hidden}"),
            ))
        }
        Kind::Sinusoidal => Ok(Positions::Sinusoidal),
        Kind::Alibi => Ok(Positions::Alibi),
        Kind::None => Ok(Positions::None),
    }
}

fn rotary(keys: &mut Reader, head_size: usize) -> Result<Positions, Error> {
    let base = keys.number("rotary_emb_base", Bounds::Positive)?.unwrap_or(10_000.0);
    let share = keys.number("rotary_pct", Bounds::Fraction)?.unwrap_or(1.0);
    let dims = (head_size as f64 * share) as usize;
    if dims == 0 || !dims.is_multiple_of(2) {
        let problem = format!(
            "{share} of a head of {head_size} (`hidden_size` / `num_attention_heads`) is {dims}, \
             but rotary positions need an even number of dimensions, at least 2"
        );
        return Err(keys.error("rotary_pct", problem));
    }
    Ok(Positions::Rotary { dims, base })
}

#[derive(Clone, Copy)]
enum Method {
    Normal,
    ScaledNormal,
    SingleResidualScaledNormal,
    Small,
    Wang,
    XavierUniform,
    XavierNormal,
    Orthogonal,
    ScaledOrthogonal,
}

const METHODS: &[(&str, Method)] = &[
    ("normal", Method::Normal),
    ("scaled_normal", Method::ScaledNormal),
    ("single_residual_scaled_normal", Method::SingleResidualScaledNormal),
    ("small_init", Method::Small),
    ("wang_init", Method::Wang),
    ("xavier_uniform", Method::XavierUniform),
    ("xavier_normal", Method::XavierNormal),
    ("orthogonal", Method::Orthogonal),
    ("scaled_orthogonal", Method::ScaledOrthogonal),
];

fn init(
    keys: &mut Reader,
    key: &str,
    default: Method,
    layers: usize,
    hidden: usize,
) -> Result<Init, Error> {
    let (layers, hidden) = (layers as f64, hidden as f64);
    let method = keys.choice(key, METHODS)?.unwrap_or(default);
    let mut std_over = |divisor: f64| {
        let std = keys.number("init_method_std", Bounds::Positive)?.unwrap_or(0.02);
        Ok::<_, Error>(Init::Normal { std: std / divisor })
    };
    Ok(match method {
        Method::Normal => std_over(1.0)?,
        Method::ScaledNormal => std_over((2.0 * layers).sqrt())?,
        Method::SingleResidualScaledNormal => std_over(layers.sqrt())?,
        Method::Small => Init::Normal { std: (2.0 / (5.0 * hidden)).sqrt() },
        Method::Wang => Init::Normal { std: 2.0 / layers / hidden.sqrt() },
        Method::XavierUniform => Init::XavierUniform,
        Method::XavierNormal => Init::XavierNormal,
        Method::Orthogonal => Init::Orthogonal { gain: 1.0 },
        Method::ScaledOrthogonal => Init::Orthogonal { gain: (2.0 / layers).sqrt() },
    })
}
