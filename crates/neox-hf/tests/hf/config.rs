//! Reading `config.json`.

use neox_config::{Activation, Positions};
use serde_json::{Value, json};

use crate::support::{Folder, assert_refused};

fn positions(changes: Value) -> Positions {
    Folder::with_config(changes).open().unwrap().model().positions
}

#[test]
fn old_and_new_spellings_give_the_same_positions() {
    let expected = Positions::Rotary { dims: 4, base: 50.0 };
    assert_eq!(positions(json!({})), expected);
    let old = json!({ "rope_parameters": null, "rotary_pct": 0.5, "rotary_emb_base": 50 });
    assert_eq!(positions(old), expected);
    assert_eq!(positions(json!({ "rotary_pct": 1.0, "rotary_emb_base": 7 })), expected);
}

#[test]
fn absent_keys_have_transformers_defaults() {
    let folder = Folder::with_config(json!({}));
    folder.write("config.json", r#"{"model_type": "gpt_neox"}"#);
    let opened = folder.open().unwrap();
    let model = opened.model();
    let sizes = [model.layers, model.hidden, model.heads, model.intermediate, model.max_positions];
    assert_eq!(sizes, [44, 6144, 64, 24_576, 2048]);
    assert_eq!([opened.vocab(), model.padded_vocab(50_277)], [50_432; 2]);
    assert_eq!(model.positions, Positions::Rotary { dims: 24, base: 10_000.0 });
    assert_eq!((model.activation, model.norm_epsilon), (Activation::Gelu, 1e-5));
    assert!(model.parallel_residual && model.attention_bias && !model.tied_head);
}

#[test]
fn what_neox8_cannot_compute_is_refused_by_key_and_value() {
    let old = |share: f64| json!({ "rope_parameters": null, "rotary_pct": share });
    let cases = [
        (json!({ "architectures": ["LlamaForCausalLM"] }), "LlamaForCausalLM"),
        (json!({ "model_type": "gpt_neo" }), "`model_type` is \"gpt_neo\""),
        (json!({ "quantization_config": { "bits": 4 } }), "`quantization_config`"),
        (json!({ "rope_scaling": { "type": "linear" } }), "`rope_scaling`, `factor` is not set"),
        (json!({ "rope_parameters": { "rope_type": "dynamic" } }), "`rope_type` is \"dynamic\""),
        (json!({ "hidden_act": "quick_gelu" }), "`hidden_act` is \"quick_gelu\""),
        (json!({ "num_attention_heads": 3 }), "3 does not divide `hidden_size` 16"),
        (json!({ "num_attention_heads": 0 }), "`num_attention_heads` is 0"),
        (json!({ "num_hidden_layers": u64::MAX }), "`num_hidden_layers`"),
        (json!({ "max_position_embeddings": 1u64 << 40 }), "`max_position_embeddings`"),
        (json!({ "layer_norm_eps": 1e-60 }), "`layer_norm_eps`"),
        (json!({ "use_parallel_residual": "yes" }), "`use_parallel_residual`"),
        (old(0.4), "`rotary_pct` 0.4 of a head of 8 is 3"),
        (old(1.5), "`rotary_pct` is 1.5"),
    ];
    for (changes, words) in cases {
        assert_refused(Folder::with_config(changes).open(), &["config.json", words]);
    }
}

#[test]
fn a_config_that_is_no_json_object_is_refused() {
    let folder = Folder::with_config(json!({}));
    for (text, words) in [("{\n,", "line 2"), ("[1]", "`model_type` is not set")] {
        folder.write("config.json", text);
        assert_refused(folder.open(), &["config.json", words]);
    }
}
