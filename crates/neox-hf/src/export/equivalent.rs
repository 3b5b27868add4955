//! Finds the family that computes a model's function.

use neox_config::{Model, Norm, Positions};

use crate::families::{self, Family};
use crate::{Dtype, Error, Result};

/// The family, and the shape that `model` has in it. That shape may have more than the model: biases,
/// gains, a second norm, and keys for every head.
pub(crate) fn find(model: &Model) -> Result<(&'static Family, Model)> {
    // The head reads the table as it was before its norm was folded in.
    let untied = Model { tied_head: model.tied_head && !model.stable_tokens, ..model.clone() };
    let is_own =
        |family: &&Family| model.family.iter().all(|own| own.model_type == family.model_type);
    let (mut candidates, mut refusal) = (Vec::new(), None);
    for family in families::ALL.iter().filter(is_own) {
        // What a family cannot express does not come back from its config.
        match family.describe(&family.config(&untied, 1, Dtype::F32)) {
            Ok(theirs) => candidates.push((family, lacking(model, &theirs), theirs)),
            Err(problem) => refusal = refusal.or(Some(problem)),
        }
    }
    // Of two that are as near, the one with the model's window is meant: Mistral, and not Llama.
    match candidates
        .into_iter()
        .min_by_key(|(_, lacking, theirs)| (lacking.len(), theirs.window != model.window))
    {
        Some((family, lacking, theirs)) if lacking.is_empty() => {
            let &Model { hidden_dropout, attention_dropout, .. } = model;
            Ok((family, Model { hidden_dropout, attention_dropout, ..theirs }))
        }
        Some((family, lacking, _)) => Err(Error::Inexpressible { nearest: family.class, lacking }),
        None => {
            let problem = refusal.unwrap_or_else(|| "this neox8 does not know its family".into());
            Err(Error::input("the model cannot be exported", problem))
        }
    }
}

/// What `ours` has and `theirs` cannot stand in for, each with the key that decides it.
fn lacking(ours: &Model, theirs: &Model) -> Vec<String> {
    let norm = |model: &Model| match model.norm {
        Norm::Layer { .. } | Norm::NonParametric => "layer norm",
        Norm::Rms => "RMSNorm",
        Norm::Scale => "ScaleNorm",
    };
    let positions = match (ours.positions, theirs.positions) {
        (Positions::None, _) => "form without positions (`pos_emb`)",
        (Positions::Learned, _) => "learned positions (`pos_emb`)",
        (Positions::Sinusoidal, _) => "sinusoidal positions (`pos_emb`)",
        (Positions::Alibi, _) => "ALiBi (`pos_emb`)",
        (_, Positions::Rotary { .. }) => "rotary positions on part of a head (`rotary_pct`)",
        _ => "rotary positions (`pos_emb`)",
    };
    let windows = |model: &Model| -> Vec<_> {
        let hides_keys = |window: &usize| *window < ours.max_positions - 1;
        (0..ours.layers).map(|block| model.window_of(block).filter(hides_keys)).collect()
    };
    let output_bias = |model: &Model| model.attention_bias && !model.only_qkv_bias;
    let lacks_attention_bias =
        ours.attention_bias && !theirs.attention_bias || output_bias(ours) && !output_bias(theirs);
    let unkeyed = |it: &Model| {
        let switches = [it.head_norms, it.post_norms, it.gains_from_one, it.scaled_embeddings];
        (
            it.head_size(),
            switches,
            it.rope_scaling,
            it.window_rope,
            [it.score_scale, it.score_cap, it.logit_cap],
        )
    };
    let gate = if ours.gated { "gated MLP" } else { "MLP without a gate" };
    let activation = format!("{:?}", ours.activation).to_lowercase();
    let differences = [
        (norm(ours) != norm(theirs), format!("{} (`norm`)", norm(ours))),
        (ours.gated != theirs.gated, format!("{gate} (`activation`)")),
        (ours.activation != theirs.activation, format!("{activation} activation (`activation`)")),
        (ours.positions != theirs.positions, positions.into()),
        (windows(ours) != windows(theirs), "sliding window (`sliding_window_width`)".into()),
        (ours.qk_norm, "norm across all heads of queries and keys (`use_qk_layernorm`)".into()),
        (
            ours.parallel_residual != theirs.parallel_residual,
            "parallel residual (`gpt_j_residual`)".into(),
        ),
        (lacks_attention_bias, "biases in attention (`use_bias_in_attn_linear`)".into()),
        (ours.mlp_bias && !theirs.mlp_bias, "biases in its MLP (`use_bias_in_mlp`)".into()),
        (unkeyed(ours) != unkeyed(theirs), "form with this model's norms and scales".into()),
    ];
    differences.into_iter().filter_map(|(differs, what)| differs.then_some(what)).collect()
}
