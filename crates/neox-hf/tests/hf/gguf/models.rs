//! Each family's files, to which llama.cpp gave the logits that transformers gives.

use neox_hf::Export;

use super::*;

fn gemma(changes: Value) -> Value {
    let mut config = json!({ "head_dim": 12, "query_pre_attn_scalar": 12, "sliding_window": 5 });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn llama3() -> Value {
    json!({
        "rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32,
        "low_freq_factor": 0.25, "high_freq_factor": 4.0,
    })
}

#[test]
fn every_family_gives_the_file_that_llama_cpp_computes_rightly() {
    let linear = json!({ "rope_type": "linear", "factor": 4.0 });
    let yarn =
        json!({ "rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32 });
    let cases = [
        ("gpt_neox", "pythia", json!({})),
        (
            "gpt_neox",
            "sequential-tied",
            json!({
                "use_parallel_residual": false, "tie_word_embeddings": true, "hidden_act": "gelu_new",
                "rotary_pct": 0.5, "rotary_emb_base": 500, "rope_scaling": linear,
            }),
        ),
        ("gpt_neox", "no-positions", json!({ "rotary_pct": 0, "hidden_act": "gelu_new" })),
        ("gpt2", "gpt2", json!({})),
        ("llama", "llama3", json!({ "rope_scaling": llama3(), "head_dim": 12, "rope_theta": 500 })),
        (
            "llama",
            "linear-biased",
            json!({
                "rope_scaling": linear, "attention_bias": true, "mlp_bias": true, "num_key_value_heads": 4,
            }),
        ),
        ("llama", "yarn-tied", json!({ "rope_scaling": yarn, "tie_word_embeddings": true })),
        ("mistral", "mistral", json!({ "sliding_window": 24 })),
        ("qwen2", "qwen2", json!({ "rope_scaling": yarn })),
        ("qwen3", "qwen3", json!({ "head_dim": 12 })),
        (
            "gemma2",
            "gemma2",
            gemma(json!({
                "num_hidden_layers": 3, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0,
                "rope_scaling": linear,
            })),
        ),
        (
            "gemma3_text",
            "gemma3",
            gemma(json!({
                "num_hidden_layers": 7, "rope_scaling": linear, "rope_local_base_freq": 100,
            })),
        ),
        ("gemma", "gemma", json!({ "head_dim": 12, "hidden_act": "gelu" })),
        ("phi3", "phi3", json!({ "partial_rotary_factor": 0.5, "sliding_window": null })),
    ];
    let (checked, tokenizer) = (Checked::new(), &Tokenizer::bytes());
    for (kind, name, changes) in &cases {
        let (name, source) = (format!("model-{name}"), model(kind, changes.clone()));
        let GgufSummary { notes, .. } =
            checked.write(&name, export(&source, tokenizer, GgmlType::F32));
        assert_eq!(notes.concat().contains("24 tokens in place of 64"), *kind == "mistral");
        if let Some(kept) = &checked.kept {
            let (model, vocab, dtype) = (source.model(), source.vocab(), Dtype::F32);
            let folder = Export { model, vocab, tokenizer, dtype, shard_bytes: u64::MAX, card: "" };
            folder.write(&kept.join(name), weight).unwrap();
        }
    }
    cases.iter().for_each(|(_, name, _)| checked.assert_verified(&format!("model-{name}")));
}

#[test]
fn what_llama_cpp_would_compute_differently_is_refused_by_name() {
    let yarn = |key: &str, value: Value| {
        json!({ "rope_scaling": {
            "rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32, key: value,
        }})
    };
    let windows_last = json!({ "layer_types": ["full_attention", "sliding_attention"] });
    let scaled_windows = json!({ "rope_parameters": {
        "full_attention": { "rope_type": "default" },
        "sliding_attention": { "rope_type": "linear", "factor": 2.0 },
    }});
    for (kind, changes, words) in [
        ("gpt_neox", json!({ "hidden_act": "relu" }), "relu activation"),
        ("llama", json!({ "hidden_act": "gelu" }), "gelu activation"),
        ("llama", json!({ "num_hidden_layers": 513 }), "512 layers"),
        ("llama", yarn("beta_fast", json!(16)), "YaRN"),
        ("llama", yarn("attention_factor", json!(1.5)), "YaRN"),
        ("llama", yarn("truncate", json!(false)), "YaRN"),
        ("qwen2", json!({ "rope_scaling": llama3() }), "llama3"),
        ("qwen2", json!({ "head_dim": 12 }), "`head_dim`"),
        ("qwen3", json!({ "attention_bias": true }), "bias on the attention's output"),
        ("gpt2", json!({ "scale_attn_weights": false }), "scale of attention scores"),
        ("gemma2", gemma(json!({ "query_pre_attn_scalar": 8 })), "scale of attention scores"),
        // llama.cpp takes this depth for Gemma 2 27B, and with it that model's scale.
        ("gemma2", gemma(json!({ "num_hidden_layers": 46 })), "scale of attention scores"),
        ("gemma2", gemma(windows_last), "`layer_types`"),
        (
            "gemma2",
            gemma(json!({ "attn_logit_softcapping": null })),
            "attention without a soft cap",
        ),
        ("gemma2", gemma(json!({ "final_logit_softcapping": null })), "logits without a soft cap"),
        ("gemma2", gemma(json!({ "tie_word_embeddings": false })), "head apart"),
        ("gemma3_text", gemma(json!({ "sliding_window_pattern": 2 })), "`layer_types`"),
        ("gemma3_text", gemma(scaled_windows), "their RoPE"),
    ] {
        assert_refused(attempt(&model(kind, changes), &Tokenizer::bytes()), &["llama.cpp", words]);
    }
}
