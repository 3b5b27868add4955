//! The network's keys, and configs for a model that exists already.

use neox_config::{Activation, Config, Error, Init, Model, Norm, Positions, Sources};

use crate::{assert_error, flags, idle_keys, run_with};

#[test]
fn model_keys_reach_the_model() {
    let run = run_with(
        "pos_emb=rotary rotary_pct=0.3 rotary_emb_base=1e6 gpt_j_residual=true no_weight_tying=true \
         bias_gelu_fusion=true layernorm_epsilon=1e-6 hidden_dropout=0.1 attention_dropout=0.2 \
         expansion_factor=2.7 mlp_multiple_of=32 make_vocab_size_divisible_by=8 model_parallel_size=2 \
         num_kv_heads=4 attention_config=[[[flash,global],all]] max_position_embeddings=48",
    );
    let expected = Model {
        intermediate: 192,
        max_positions: 48,
        vocab_multiple: 16,
        positions: Positions::Rotary { dims: 4, base: 1e6 },
        parallel_residual: true,
        tied_head: false,
        activation: Activation::GeluTanh,
        norm_epsilon: 1e-6,
        hidden_dropout: 0.1,
        attention_dropout: 0.2,
        ..run_with("").model
    };
    assert_eq!(run.model, expected);
    assert_eq!(run_with("intermediate_size=100").model.intermediate, 100);
}

#[test]
fn init_methods_fold_in_depth_and_width() {
    let normal = |std| Init::Normal { std };
    for (name, layers, hidden, expected) in [
        ("normal", 8, 64, normal(0.5)),
        ("scaled_normal", 8, 64, normal(0.125)),
        ("single_residual_scaled_normal", 4, 64, normal(0.25)),
        ("small_init", 8, 40, normal(0.1)),
        ("wang_init", 8, 64, normal(0.031_25)),
        ("xavier_uniform", 8, 64, Init::XavierUniform),
        ("xavier_normal", 8, 64, Init::XavierNormal),
        ("orthogonal", 8, 64, Init::Orthogonal { gain: 1.0 }),
        ("scaled_orthogonal", 8, 64, Init::Orthogonal { gain: 0.5 }),
    ] {
        let set = format!(
            "init_method={name} num_layers={layers} hidden_size={hidden} init_method_std=0.5"
        );
        assert_eq!(run_with(&set).model.init, expected, "{name}");
    }
}

#[test]
fn layer_keys_reach_the_model() {
    let run = run_with(
        "num_kv_heads=2 sliding_window_width=8 use_qk_layernorm=true use_bias_in_attn_linear=false \
         use_bias_in_mlp=false gpt_j_residual=true gpt_j_tied=true pos_emb=alibi activation=mish \
         use_bias_in_norms=false",
    );
    let expected = Model {
        kv_heads: 2,
        window: Some(8),
        qk_norm: true,
        attention_bias: false,
        mlp_bias: false,
        parallel_residual: true,
        shared_norm: true,
        positions: Positions::Alibi,
        activation: Activation::Mish,
        norm: Norm::Layer { bias: false },
        ..run_with("").model
    };
    assert_eq!((run.model, run.notes), (expected, vec![]));
    assert!(!run_with("gpt_j_tied=true").model.shared_norm);
    assert_eq!(idle_keys("gpt_j_tied=true"), "gpt_j_tied");
}

#[test]
fn each_norm_takes_its_own_epsilon() {
    let all = "layernorm_epsilon=0.1 rms_norm_epsilon=0.2 scalenorm_epsilon=0.3";
    for (name, norm, given, default) in [
        ("layernorm", Norm::Layer { bias: true }, 0.1, 1e-5),
        ("non_parametric_layernorm", Norm::NonParametric, 0.1, 1e-5),
        ("rmsnorm", Norm::Rms, 0.2, 1e-8),
        ("scalenorm", Norm::Scale, 0.3, 1e-8),
    ] {
        let model = run_with(&format!("norm={name} {all}")).model;
        assert_eq!((model.norm, model.norm_epsilon), (norm, given));
        assert_eq!(run_with(&format!("norm={name}")).model.norm_epsilon, default);
    }
}

#[test]
fn a_gated_mlp_is_a_third_as_wide_as_its_key_says() {
    // Those of upstream's llama/7B, llama2/70B and mistral/7B.
    for (size, multiple, inner) in [(32_768, 256, 11_008), (86_016, 256, 28_672), (14_336, 1, 4778)]
    {
        let set = format!("activation=swiglu intermediate_size={size} mlp_multiple_of={multiple}");
        let model = run_with(&set).model;
        assert_eq!((model.activation, model.gated), (Activation::Silu, true));
        assert_eq!(model.intermediate, inner);
    }
}

/// Each changes one thing that weights depend on, by its last key.
const CHANGES: &[&str] = &[
    "num_layers=3",
    "hidden_size=128",
    "num_attention_heads=8",
    "num_kv_heads=2",
    "sliding_window_width=4",
    "use_qk_layernorm=true",
    "use_bias_in_attn_linear=false",
    "use_bias_in_mlp=false",
    "activation=relu",
    "activation=geglu",
    "bias_gelu_fusion=true",
    "intermediate_size=100",
    "max_position_embeddings=64",
    "pos_emb=sinusoidal",
    "pos_emb=rotary rotary_pct=0.5",
    "pos_emb=rotary rotary_emb_base=500",
    "gpt_j_residual=true",
    "gpt_j_residual=true gpt_j_tied=true",
    "no_weight_tying=true",
    "norm=scalenorm",
    "use_bias_in_norms=false",
    "layernorm_epsilon=0.5",
    "norm=rmsnorm rms_norm_epsilon=0.5",
    "quantization.stable_embedding=true",
    "use_bnb_optimizer=true",
];

#[test]
fn a_difference_between_models_names_its_key() {
    for set in CHANGES {
        let (before, last) = set.rsplit_once(' ').unwrap_or(("", set));
        let found = run_with(set).model.difference(&run_with(before).model);
        assert_eq!(found.expect(set).key, last.split_once('=').unwrap().0);
    }
    let harmless = run_with("hidden_dropout=0.1 init_method=small_init model_parallel_size=2");
    assert_eq!(harmless.model.difference(&run_with("").model), None);
}

/// `set` alone, completed from a model with 1000 rows.
fn inherit(set: &str, base: &Model) -> Result<(Model, Vec<String>), Error> {
    let sources = Sources { set: flags(set).set, ..Sources::default() };
    Config::load(&sources)?.with_model("base", base, 1000, None)?.model()
}

#[test]
fn a_config_without_a_shape_takes_any_models() {
    // 98 x (2 / 98) is just below 2.
    let awkward = "hidden_size=98 num_attention_heads=1 pos_emb=rotary rotary_pct=0.03";
    for set in CHANGES.iter().chain([&awkward]) {
        let base = run_with(set).model;
        let (model, notes) = inherit("hidden_dropout=0.5", &base).unwrap();
        assert_eq!((model.difference(&base), notes), (None, vec![]), "{set}");
        assert_eq!((model.hidden_dropout, model.padded_vocab(257)), (0.5, 1000));
    }
}

#[test]
fn a_contradiction_names_both_values() {
    let base = run_with("pos_emb=rotary rotary_pct=0.25").model;
    for (set, words) in [
        ("hidden_size=99", ["--set hidden_size:", "99", "base has 64"]),
        ("rotary_pct=1", ["--set rotary_pct:", "1.0", "base has 0.25"]),
        ("expansion_factor=2", ["--set expansion_factor:", "128", "base has 256"]),
        ("norm=rmsnorm", ["--set norm:", "rmsnorm", "base has layernorm"]),
        ("sliding_window_width=7", ["--set sliding_window_width:", "7", "base has none"]),
    ] {
        assert_error(inherit(set, &base), &words);
    }
}

#[test]
fn the_form_of_gelu_and_the_padding_give_way_with_a_note() {
    let base = run_with("").model;
    let (model, notes) = inherit("bias_gelu_fusion=true model_parallel_size=2", &base).unwrap();
    assert_eq!((model.activation, model.padded_vocab(600)), (Activation::Gelu, 1000));
    assert!(notes[0].contains("keeping exact GELU") && notes[1].contains("1000 rows"), "{notes:?}");
}

#[test]
fn a_stored_model_is_held_to_the_rules_of_a_config() {
    let model = run_with("pos_emb=rotary").model;
    model.check("stored").unwrap();
    assert_error(Model { heads: 0, ..model }.check("stored"), &["`num_attention_heads` of stored"]);
}
