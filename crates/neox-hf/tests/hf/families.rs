//! Each family's config, tensors and adapters, from `tests/fixtures/make_families.py` at the root.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs;
use std::path::{Path, PathBuf};

use burn::tensor::{Device, TensorData};
use neox_config::{Adapter, Frozen, Model, Parameter, Rope, RopeScaling};
use neox_hf::{AdapterExport, Dtype, Error, Export, HfModel, Safetensors, Tensor};
use neox_model::{GptNeoxConfig, TokenBatch};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::export::{destination, gpt2_tokenizer, like_mistral, model, weight};
use crate::support::*;

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/families")
}

fn families() -> Vec<(String, HfModel)> {
    let names =
        fs::read_dir(fixtures()).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let open = |name: String| (name.clone(), HfModel::from_folder(&fixtures().join(name)).unwrap());
    let all: Vec<_> = names.map(open).collect();
    assert!(!all.is_empty());
    all
}

/// The tensors of the files in `folder` whose names start so.
fn tensors(folder: &Path, start: &str) -> BTreeMap<String, Tensor> {
    let names =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let files = names.filter(|name| name.starts_with(start) && name.ends_with(".safetensors"));
    let read = |file: Safetensors| {
        file.names().into_iter().map(move |name| (name.clone(), file.read(&name).unwrap()))
    };
    files.flat_map(|name| read(Safetensors::open(&folder.join(name)).unwrap())).collect()
}

/// A folder with the config of `family`, in which `changes` replaces keys.
fn changed(family: &str, changes: Value) -> Folder {
    let (folder, mut config) =
        (Folder(tempdir().unwrap()), read_json(&fixtures().join(family).join("config.json")));
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    folder.write("config.json", config.to_string());
    folder
}

#[test]
fn an_export_in_shards_has_the_tensors_that_came_in_and_gives_transformers_our_logits() {
    let (scratch, tokenizer) =
        (tempdir().unwrap(), gpt2_tokenizer(["a", "b"].map(String::from).into_iter()));
    let exports = families().into_iter().map(|(name, opened)| {
        let (to, weights) =
            (destination(&scratch).join(format!("family_{name}")), opened.weights().unwrap());
        let export = Export {
            shard_bytes: 4000,
            ..exporter(opened.model(), opened.vocab(), &tokenizer, Dtype::BF16)
        };
        export.write(&to, |it| weights.read(&it.path)).unwrap();
        (name, to)
    });
    let (exports, recorded) = (exports.collect::<Vec<_>>(), read_json(&fixture("exports.json")));
    for (name, to) in exports {
        let (original, expected) = (fixtures().join(&name), &recorded[format!("family_{name}")]);
        assert!(tensors(&to, "model-0000") == tensors(&original, "model"), "{name}");
        assert_eq!(read_json(&to.join("config.json")), expected["config"], "{name}");
        for folder in [original, to] {
            assert_close(&imported_logits(&folder), &expected["logits"], &name);
        }
    }
}

/// Adapters on all layers, over a base in floats.
fn all_adapters() -> Frozen {
    let lora = json!({ "rank": 2, "alpha": 3.0, "targets": ["layers."] });
    serde_json::from_value(
        json!({ "base": "float", "skip": [], "outlier_threshold": null, "lora": lora }),
    )
    .unwrap()
}

#[test]
fn peft_gives_each_exported_adapter_our_logits() {
    let (scratch, frozen) = (tempdir().unwrap(), &all_adapters());
    // A model of no family has one adapter over each fused layer, which the export must divide.
    let fused = [
        ("as_mistral".to_owned(), model(like_mistral)),
        ("grouped_keys".to_owned(), model(|it| (it.heads, it.kv_heads) = (4, 2))),
    ];
    let fused = fused.map(|(name, model)| (name, model, None));
    let published = families().into_iter().map(|(name, it)| {
        (format!("family_{name}"), it.model().clone(), Some(it.weights().unwrap()))
    });
    let exports = fused.into_iter().chain(published).map(|(name, model, weights)| {
        let fetch = |Parameter { path, shape, .. }: &_| match &weights {
            Some(weights) if !path.contains("lora") => weights.read(path).unwrap(),
            _ => weight(path, shape),
        };
        let to = destination(&scratch).join(format!("{name}_adapter"));
        let export = AdapterExport {
            model: &model,
            frozen,
            base: None,
            tokenizer: None,
            dtype: Dtype::F32,
            card: "",
        };
        export.write(&to, |it| Ok::<_, Error>(fetch(it))).unwrap();
        (name, to, adapted_logits(&model, frozen, fetch))
    });
    let (exports, recorded) = (exports.collect::<Vec<_>>(), read_json(&fixture("exports.json")));
    for (name, to, logits) in exports {
        let expected = &recorded[format!("{name}_adapter")];
        assert_close(&logits, &expected["logits"], &name);
        // These two show that today's folder is the one that peft was given.
        assert_eq!(read_json(&to.join("adapter_config.json")), expected["config"], "{name}");
        let weighted = |tensor: Tensor| {
            (1..)
                .zip(tensor.values())
                .map(|(place, x)| f64::from(place) * f64::from(x))
                .sum::<f64>()
        };
        let sums: Vec<_> = tensors(&to, "adapter").into_values().map(weighted).collect();
        assert_eq!(json!(sums), expected["weighted_sums"], "{name}");
    }
}

fn adapted_logits(
    model: &Model,
    frozen: &Frozen,
    fetch: impl Fn(&Parameter) -> Tensor,
) -> Vec<f32> {
    let config =
        GptNeoxConfig { frozen: Some(frozen), ..GptNeoxConfig::new(model, model.vocab_multiple) };
    let fetch =
        |it: &Parameter| Ok::<_, Infallible>(TensorData::new(fetch(it).values(), it.shape.clone()));
    let Ok(model) = config.load(&Device::flex(), fetch);
    model
        .logits(&TokenBatch::new(&TOKENS, TOKENS.len() - 1, &Device::flex()).inputs)
        .try_into_vec_as()
        .unwrap()
}

#[test]
fn each_of_a_familys_layers_has_an_adapter_to_itself() {
    let model = HfModel::from_folder(&fixtures().join("qwen2")).unwrap().model().clone();
    let adapters: Vec<_> = model.matrices(1).flat_map(|it| all_adapters().adapters(&it)).collect();
    let outputs: Vec<_> = adapters.iter().map(|Adapter { b, .. }| b.shape[0]).collect();
    assert_eq!(outputs, [24, 12, 12, 24, 13, 13, 24]);
}

/// The sizes are those of published configs, in transformers 4's spelling, and the counts are those
/// that transformers finds for them.
#[test]
fn published_shapes_have_their_counts_of_parameters() {
    for case in read_json(&fixture("published_shapes.json")).as_array().unwrap() {
        let folder = Folder(tempdir().unwrap());
        folder.write("config.json", case["config"].to_string());
        let opened = folder.open().unwrap();
        let model = opened.model();
        assert_eq!(
            json!(model.parameter_count(opened.vocab()) as u64),
            case["parameters"],
            "{}",
            case["name"]
        );
        let windows: Vec<_> =
            (0..model.layers).map(|block| model.window_of(block).map(|it| it + 1)).collect();
        assert_eq!(json!(windows), case["windows"], "{}", case["name"]);
        let ropes = [model.rope(), model.window_rope].into_iter().flatten();
        assert_eq!(ropes.clone().count(), case["frequencies"].as_array().unwrap().len());
        for (rope, expected) in ropes.zip(case["frequencies"].as_array().unwrap()) {
            let ours: Vec<_> = rope
                .frequencies(model.rotary_dims())
                .step_by(4)
                .chain([rope.magnitude()])
                .collect();
            let theirs: Vec<f64> = serde_json::from_value(expected.clone()).unwrap();
            assert_eq!(ours.len(), theirs.len());
            assert!(
                ours.iter().zip(theirs).all(|(ours, theirs)| (ours / theirs - 1.0).abs() < 2e-6),
                "{}",
                case["name"]
            );
        }
        model.check("it").unwrap();
    }
}

#[test]
fn gemma_3s_old_keys_scale_only_the_layers_without_a_window() {
    let old = json!({
        "rope_parameters": null, "rope_theta": 500, "rope_local_base_freq": 9,
        "rope_scaling": { "rope_type": "linear", "factor": 2.5 },
    });
    let [old, new] =
        [old, json!({})].map(|it| changed("gemma3", it).open().unwrap().model().clone());
    assert_eq!(old, new);
    assert_eq!(old.rope_scaling, Some(RopeScaling::Linear { factor: 2.5 }));
    assert_eq!(old.window_rope, Some(Rope { base: 9.0, scaling: None }));
}

#[test]
fn a_setting_that_cannot_be_honoured_is_refused_by_name_without_the_weights() {
    let rope = |keys: Value| json!({ "rope_scaling": keys });
    let cases = [
        (
            "llama",
            json!({ "architectures": ["LlamaForSequenceClassification"] }),
            "`architectures`",
        ),
        ("llama", json!({ "model_type": "mixtral" }), "neox8 reads gpt_neox, llama, mistral"),
        ("llama", json!({ "num_key_value_heads": 2 }), "`num_key_value_heads` 2 does not divide"),
        ("llama", json!({ "head_dim": 5 }), "heads are 5 wide"),
        ("llama", json!({ "partial_rotary_factor": 0.67 }), "`partial_rotary_factor`"),
        (
            "llama",
            json!({ "head_dim": 1 << 24, "num_attention_heads": 4096, "num_key_value_heads": 1 }),
            "`head_size`",
        ),
        ("llama", rope(json!({ "type": "dynamic", "factor": 2 })), "`type` is \"dynamic\""),
        ("llama", rope(json!({ "type": "llama3", "factor": 2 })), "`low_freq_factor` is not set"),
        ("llama", rope(json!({ "type": "yarn", "beta_fast": 1 })), "`beta_slow` is not below"),
        ("llama", rope(json!("linear")), "one block of keys"),
        ("mistral", json!({ "sliding_window": 0 }), "`sliding_window` is 0"),
        ("qwen2", json!({ "layer_types": ["full_attention"] }), "each of the 2 layers"),
        ("qwen2", json!({ "use_sliding_window": false }), "there is no `sliding_window`"),
        (
            "qwen3",
            json!({ "layer_types": ["full_attention", "chunked_attention"] }),
            "chunked_attention",
        ),
        ("gemma2", json!({ "final_logit_softcapping": 0 }), "`final_logit_softcapping` is 0"),
        ("gemma3", json!({ "use_bidirectional_attention": true }), "`use_bidirectional_attention`"),
        ("gemma3", json!({ "attn_logit_softcapping": 50 }), "`attn_logit_softcapping`"),
        ("gemma3", rope(json!("dynamic")), "`rope_scaling` has \"dynamic\""),
        ("gemma3", json!({ "rope_parameters": [1] }), "`rope_parameters` has [1]"),
        ("phi3", rope(json!({ "type": "longrope" })), "LongRoPE"),
        (
            "gpt2",
            json!({ "scale_attn_by_inverse_layer_idx": true }),
            "`scale_attn_by_inverse_layer_idx`",
        ),
        ("gpt2", json!({ "add_cross_attention": true }), "`add_cross_attention`"),
    ];
    for (family, changes, words) in cases {
        assert_refused(changed(family, changes).open(), &["config.json", words]);
    }
}

#[test]
fn weights_that_do_not_fit_are_refused_by_the_familys_own_names() {
    let refusal = |family: &str, changes: Value, dropped: &str| {
        let (folder, mut stored) =
            (changed(family, changes), tensors(&fixtures().join(family), "model"));
        stored.remove(dropped);
        folder.write_tensors("model.safetensors", &Vec::from_iter(stored));
        folder.weights()
    };
    let key = "model.layers.1.self_attn.k_proj.weight";
    assert_refused(refusal("llama", json!({}), key), &["lack", key]);
    assert_refused(
        refusal("llama", json!({ "mlp_bias": false }), ""),
        &["unknown", "layers.0.mlp.down_proj.bias"],
    );
    assert_refused(
        refusal("llama3", json!({ "tie_word_embeddings": false }), ""),
        &["`lm_head.weight`"],
    );
    assert_refused(
        refusal("gpt2", json!({ "n_inner": 12 }), ""),
        &["h.0.mlp.c_fc.weight", "[18, 13]", "[18, 12]"],
    );
}
