//! The network's shape and initialisation.

use super::parallel::Parallelism;
use crate::reader::{Bounds, MAX_SIZE, Reader};
use crate::settings::{ACTIVATIONS, NORMS};
use crate::{Activation, Error, Init, Model, Norm, Positions};

/// Leaves room to count the bytes of weights, gradients and state in 64 bits.
const MAX_PARAMETERS: u128 = 1 << 56;

/// The network, and notes on the keys that give way to an inherited one.
pub(super) fn read(
    keys: &mut Reader,
    parallelism: &Parallelism,
) -> Result<(Model, Vec<String>), Error> {
    if !keys.config.is_set("num_layers") && !keys.config.is_set("hidden_size") {
        return Err(Error::Missing(format!(
            "no model in {}: pass --from (a run folder, a Hugging Face folder or a hub name), \
             or set `num_layers`, `hidden_size` and `num_attention_heads`",
            keys.config.files()
        )));
    }
    let layers = keys.required_size("num_layers")?;
    let hidden = keys.required_size("hidden_size")?;
    let head_size = keys.config.inherited.as_ref().and_then(|it| it.model.head_size);
    let heads = heads(keys, hidden, head_size)?;
    // `architecture::check` has seen to its value.
    keys.value("attention_config");
    let positions = positions(keys, hidden, head_size.unwrap_or(hidden / heads))?;
    let draws_weights = keys.config.inherited.is_none();
    let [init, output_init] =
        keys.effective_if(draws_weights, |keys| inits(keys, layers as f64, hidden as f64))?;
    let (activation, gated) = activation(keys)?;
    let (norm, norm_epsilon) = norm(keys)?;
    let parallel_residual = keys.flag("gpt_j_residual")?;
    let mut model = Model {
        layers,
        hidden,
        heads,
        kv_heads: kv_heads(keys, heads)?,
        window: keys.size("sliding_window_width")?,
        qk_norm: keys.flag("use_qk_layernorm")?,
        attention_bias: keys.switch("use_bias_in_attn_linear")?.unwrap_or(true),
        mlp_bias: keys.switch("use_bias_in_mlp")?.unwrap_or(true),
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
        init,
        output_init,
        head_size,
        ..Model::default()
    };
    let per_layer = hidden as u128 * (4 * hidden as u128 + 3 * model.intermediate as u128);
    if layers as u128 * per_layer > MAX_PARAMETERS {
        let problem =
            format!("{layers} layers of this width hold more parameters than can be addressed");
        let key = if layers > hidden { "num_layers" } else { "hidden_size" };
        return Err(keys.error(key, problem));
    }
    model.vocab_multiple = keys.config.vocab_multiple.unwrap_or(model.vocab_multiple);
    let notes = match &keys.config.inherited {
        Some(inherited) => inherited.impose(keys.config, &mut model)?,
        None => Vec::new(),
    };
    Ok((model, notes))
}

fn heads(keys: &mut Reader, hidden: usize, own_size: Option<usize>) -> Result<usize, Error> {
    let heads = keys.required_size("num_attention_heads")?;
    if own_size.is_none() && !hidden.is_multiple_of(heads) {
        let problem = format!("{heads} does not divide {hidden}");
        return Err(keys.conflict("num_attention_heads", problem, "hidden_size"));
    }
    Ok(heads)
}

fn kv_heads(keys: &mut Reader, heads: usize) -> Result<usize, Error> {
    let kv_heads = keys.size("num_kv_heads")?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        let problem = format!("{kv_heads} does not divide {heads}");
        return Err(keys.conflict("num_kv_heads", problem, "num_attention_heads"));
    }
    // No count contradicts groups: they may have one head each, or all.
    let kinds = [("multihead", heads), ("multiquery", 1), ("groupedquery", kv_heads)];
    if let Some(meant) = keys.choice("attention_type", &kinds)?.filter(|&meant| meant != kv_heads)
        && !keys.config.overrules("num_kv_heads", "attention_type")
    {
        let problem =
            format!("the run has {kv_heads} heads of keys; set `num_kv_heads` to {meant}");
        return Err(keys.error("attention_type", problem));
    }
    Ok(kv_heads)
}

fn positions(keys: &mut Reader, hidden: usize, head_size: usize) -> Result<Positions, Error> {
    let kinds = [
        ("learned", Positions::Learned),
        ("rotary", Positions::Rotary { dims: head_size, base: 10_000.0 }),
        ("sinusoidal", Positions::Sinusoidal),
        ("alibi", Positions::Alibi),
        ("none", Positions::None),
    ];
    match keys.choice("pos_emb", &kinds)?.unwrap_or(Positions::Learned) {
        Positions::Rotary { dims, base } => rotary(keys, dims, base),
        Positions::Sinusoidal if !hidden.is_multiple_of(2) => {
            let origin = keys.config.origin("hidden_size");
            let problem =
                format!("sinusoidal positions need an even width, and {origin} is {hidden}");
            Err(keys.error("pos_emb", problem))
        }
        other => Ok(other),
    }
}

fn rotary(keys: &mut Reader, head_size: usize, usual_base: f64) -> Result<Positions, Error> {
    let base = keys.number("rotary_emb_base", Bounds::Positive)?.unwrap_or(usual_base);
    let share = keys.number("rotary_pct", Bounds::Fraction)?.unwrap_or(1.0);
    let dims = (head_size as f64 * share) as usize;
    if dims == 0 || !dims.is_multiple_of(2) {
        let problem = format!(
            "{share} of a head of {head_size} (`hidden_size` / `num_attention_heads`) is {dims}, \
             but rotary positions need an even number of dimensions, at least 2"
        );
        let causes = ["hidden_size", "num_attention_heads"];
        return Err(keys.error_after(&causes, "rotary_pct", problem));
    }
    Ok(Positions::Rotary { dims, base })
}

/// `init_method`, then `output_layer_init_method`.
fn inits(keys: &mut Reader, layers: f64, hidden: f64) -> Result<[Init; 2], Error> {
    #[derive(Clone, Copy)]
    enum Method {
        /// Normal, with `init_method_std` divided by this.
        StdOver(f64),
        Fixed(Init),
    }
    use Method::{Fixed, StdOver};
    let (normal, scaled_normal) = (StdOver(1.0), StdOver((2.0 * layers).sqrt()));
    let methods = [
        ("normal", normal),
        ("scaled_normal", scaled_normal),
        ("single_residual_scaled_normal", StdOver(layers.sqrt())),
        ("small_init", Fixed(Init::Normal { std: (2.0 / (5.0 * hidden)).sqrt() })),
        ("wang_init", Fixed(Init::Normal { std: 2.0 / layers / hidden.sqrt() })),
        ("xavier_uniform", Fixed(Init::XavierUniform)),
        ("xavier_normal", Fixed(Init::XavierNormal)),
        ("orthogonal", Fixed(Init::Orthogonal { gain: 1.0 })),
        ("scaled_orthogonal", Fixed(Init::Orthogonal { gain: (2.0 / layers).sqrt() })),
    ];
    let mut init = |key, default| match keys.choice(key, &methods)?.unwrap_or(default) {
        StdOver(divisor) => {
            let std = keys.number("init_method_std", Bounds::Positive)?.unwrap_or(0.02);
            Ok(Init::Normal { std: std / divisor })
        }
        Fixed(init) => Ok(init),
    };
    Ok([init("init_method", normal)?, init("output_layer_init_method", scaled_normal)?])
}

fn activation(keys: &mut Reader) -> Result<(Activation, bool), Error> {
    Ok(match keys.choice("activation", ACTIVATIONS)?.unwrap_or((Activation::Gelu, false)) {
        (Activation::Gelu, false) if keys.flag("bias_gelu_fusion")? => {
            (Activation::GeluTanh, false)
        }
        other => other,
    })
}

fn norm(keys: &mut Reader) -> Result<(Norm, f64), Error> {
    let mut norm = keys.choice("norm", NORMS)?.unwrap_or(Norm::Layer { bias: true });
    if let Norm::Layer { bias } = &mut norm {
        *bias = keys.switch("use_bias_in_norms")?.unwrap_or(true);
    }
    let (key, default) = norm.epsilon_key();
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
