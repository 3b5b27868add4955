//! The network's shape and initialisation.

use serde_json::Value;

use super::batch::Parallelism;
use crate::reader::{Bounds, MAX_SIZE, Reader, as_whole, choose};
use crate::yaml::quote;
use crate::{Activation, Config, Error, Init, Model, Positions};

/// Leaves room to count the bytes of weights, gradients and state in 64 bits.
const MAX_PARAMETERS: u128 = 1 << 56;

pub(super) fn read(keys: &mut Reader, parallelism: &Parallelism) -> Result<Model, Error> {
    let layers = keys.required_size("num_layers")?;
    let hidden = keys.required_size("hidden_size")?;
    let heads = heads(keys, hidden)?;
    // `check_layer_kinds` has seen to its value.
    keys.value("attention_config");
    let positions = positions(keys, hidden / heads)?;
    let model = Model {
        layers,
        hidden,
        heads,
        intermediate: intermediate(keys, hidden)?,
        max_positions: keys.required_size("max_position_embeddings")?,
        vocab_multiple: vocab_multiple(keys, parallelism)?,
        positions,
        stable_tokens: keys.flag("quantization.stable_embedding")?,
        stable_positions: positions == Positions::Learned && keys.flag("use_bnb_optimizer")?,
        parallel_residual: keys.flag("gpt_j_residual")?,
        tied_head: !keys.flag("no_weight_tying")?,
        activation: if keys.flag("bias_gelu_fusion")? {
            Activation::GeluTanh
        } else {
            Activation::Gelu
        },
        norm_epsilon: keys.number("layernorm_epsilon", Bounds::Positive)?.unwrap_or(1e-5),
        hidden_dropout: keys.number("hidden_dropout", Bounds::BelowOne)?.unwrap_or(0.0),
        attention_dropout: keys.number("attention_dropout", Bounds::BelowOne)?.unwrap_or(0.0),
        init: init(keys, "init_method", Method::Normal, layers, hidden)?,
        output_init: init(keys, "output_layer_init_method", Method::ScaledNormal, layers, hidden)?,
    };
    let per_layer = hidden as u128 * (4 * hidden as u128 + 2 * model.intermediate as u128);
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
    if keys.size("num_kv_heads")?.is_some_and(|kv_heads| kv_heads != heads) {
        let problem = format!(
            "grouped-query attention is not supported; neox8 takes only {heads}, \
             as `num_attention_heads`"
        );
        return Err(keys.error("num_kv_heads", problem));
    }
    Ok(heads)
}

fn intermediate(keys: &mut Reader, hidden: usize) -> Result<usize, Error> {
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

fn positions(keys: &mut Reader, head_size: usize) -> Result<Positions, Error> {
    #[derive(Clone, Copy)]
    enum Kind {
        Learned,
        Rotary,
        None,
    }
    let kinds = [("learned", Kind::Learned), ("rotary", Kind::Rotary), ("none", Kind::None)];
    match keys.choice("pos_emb", &kinds)?.unwrap_or(Kind::Learned) {
        Kind::Learned => Ok(Positions::Learned),
        Kind::Rotary => rotary(keys, head_size),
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
