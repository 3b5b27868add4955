//! State formats, weight formats and parameter groups.

use neox_config::{ParameterGroup, StateFormat, WeightFormat};

use crate::{assert_error, flags, idle_keys, resolve, run_with};

/// One group as a `--set` argument without spaces.
fn group(field: &str, name: &str) -> String {
    format!(r#"quantization.groups=[{{"match":"mlp","{field}":"{name}"}}]"#)
}

#[test]
fn the_named_state_wins_over_use_bnb_optimizer() {
    assert_eq!(run_with("use_bnb_optimizer=true").optimizer.state, StateFormat::LogSpan8);
    for (name, state) in [
        ("32bit", StateFormat::Float32),
        ("8bit", StateFormat::LogSpan8),
        ("8bit-bnb", StateFormat::Dynamic8),
        ("4bit", StateFormat::LogSpan4),
    ] {
        for bnb in [true, false] {
            let set = format!("pos_emb=none use_bnb_optimizer={bnb} quantization.state={name}");
            assert_eq!(run_with(&set).optimizer.state, state, "{set}");
            assert_eq!(idle_keys(&set), "use_bnb_optimizer");
        }
    }
}

#[test]
fn block_settings_count_only_when_some_state_is_quantized() {
    for (state, idle) in [
        ("", "quantization.{block_size, min_size}"),
        (&group("state", "32bit"), "quantization.{block_size, min_size}"),
        ("use_bnb_optimizer=true", ""),
        ("quantization.state=4bit", ""),
        (&group("state", "8bit-bnb"), ""),
    ] {
        for size in [32, 1024] {
            let set = format!("quantization.block_size={size} quantization.min_size=0 {state}");
            let optimizer = run_with(&set).optimizer;
            assert_eq!((optimizer.block_size, optimizer.min_quantized_size), (size, 0));
            assert_eq!(idle_keys(&set), idle, "{set}");
        }
    }
}

#[test]
fn min_size_wins_over_bitsandbytes_name_for_it() {
    let bnb = "use_bnb_optimizer=true optimizer.params.min_8bit_size=100";
    let both = format!("{bnb} quantization.min_size=7");
    for (set, size, idle) in [(bnb, 100, ""), (&both, 7, "optimizer.params.min_8bit_size")] {
        assert_eq!(run_with(set).optimizer.min_quantized_size, size);
        assert_eq!(idle_keys(set), idle);
    }
}

#[test]
fn sixteen_bit_weights_have_no_master_unless_asked() {
    for (precision, name, format) in [
        ("fp16", "null", WeightFormat::Corrected),
        ("fp16", "master", WeightFormat::Master),
        ("fp16", "corrected", WeightFormat::Corrected),
        ("bfloat16", "null", WeightFormat::Stochastic),
        ("bfloat16", "master", WeightFormat::Master),
        ("bfloat16", "corrected", WeightFormat::Corrected),
        ("bfloat16", "stochastic", WeightFormat::Stochastic),
    ] {
        let set = format!("precision={precision} quantization.weights={name}");
        assert_eq!(run_with(&set).optimizer.weights, format, "{set}");
        assert_eq!(idle_keys(&set), "");
    }
}

#[test]
fn fp16_refuses_stochastic_weights() {
    let in_fp16 = |set: &str| resolve("precision: fp16", &flags(set));
    let cause = "stochastic needs BF16";
    assert_error(
        in_fp16("quantization.weights=stochastic"),
        &["--set quantization.weights", cause],
    );
    let parts = ["--set quantization.groups: entry 1", cause];
    assert_error(in_fp16(&group("weights", "stochastic")), &parts);
}

#[test]
fn fp32_reports_weight_formats_as_without_effect() {
    let set = format!("quantization.weights=stochastic {}", group("weights", "corrected"));
    let optimizer = run_with(&set).optimizer;
    assert_eq!(optimizer.weights, WeightFormat::Master);
    assert_eq!(optimizer.groups[0].weights, Some(WeightFormat::Master));
    assert_eq!(idle_keys(&set), "quantization.weights, quantization.groups[].weights");
}

#[test]
fn groups_keep_their_order_in_a_file_and_through_set() {
    let expected = [
        ParameterGroup {
            patterns: vec!["embed_in".into(), "embed_out".into()],
            rule: None,
            lr_scale: None,
            weight_decay: None,
            state: Some(StateFormat::Float32),
            weights: Some(WeightFormat::Master),
        },
        ParameterGroup {
            patterns: vec!["layers.0.".into()],
            rule: None,
            lr_scale: None,
            weight_decay: Some(0.0),
            state: None,
            weights: None,
        },
    ];
    let lines = "
quantization:
  groups:
    - match: [embed_in, embed_out]
      state: 32bit
      weights: master
    - match: layers.0.
      weight_decay: 0
      state: null
";
    let mut sources = flags("precision=fp16");
    let run = resolve(lines, &sources).unwrap();
    assert_eq!(run.optimizer.groups, expected);
    assert_eq!(run.notes, [""; 0]);

    sources.set.push(
        "quantization.groups=[{match: [embed_in, embed_out], state: 32bit, weights: master}, \
         {match: layers.0., weight_decay: 0}]"
            .into(),
    );
    assert_eq!(resolve("", &sources).unwrap(), run);
    assert_eq!(resolve(lines, &flags("quantization.groups=[]")).unwrap(), run_with(""));
}

#[test]
fn a_bad_group_is_named_by_its_entry() {
    for (entry, cause) in [
        ("mlp", "expected a map"),
        ("{match: mlp, lr: 0.1}", "unknown field `lr`"),
        ("{match: mlp, state: 8bit, stat: null}", "unknown field `stat`"),
        ("{state: 8bit}", "`match` is needed"),
        ("{match: '', state: 8bit}", "`match`: a text is empty"),
        ("{match: [mlp, ''], state: 8bit}", "`match`: a text is empty"),
        ("{match: [], state: 8bit}", "`match`: expected a text or a list of texts, found []"),
        ("{match: [mlp, 0], state: 8bit}", "`match`: expected a text"),
        ("{match: mlp}", "sets nothing"),
        ("{match: mlp, state: null}", "sets nothing"),
        ("{match: mlp, weight_decay: -1}", "`weight_decay`: expected an FP32 number of at least 0"),
        ("{match: mlp, optimizer: sm3}", "`optimizer`: \"sm3\" is not supported"),
        ("{match: mlp, state: 2bit}", "`state`: \"2bit\" is not supported"),
        ("{match: mlp, weights: half}", "`weights`: \"half\" is not supported"),
    ] {
        let lines = format!("quantization: {{groups: [{{match: a, state: 8bit}}, {entry}]}}");
        let parts = ["`quantization.groups` in tiny.yml: entry 2, ", cause];
        assert_error(resolve(&lines, &flags("")), &parts);
    }
}

#[test]
fn groups_are_one_list_that_is_set_whole() {
    let lone = "quantization: {groups: {match: mlp, state: 8bit}}";
    assert_error(
        resolve(lone, &flags("")),
        &["`quantization.groups` in tiny.yml", "a list such as"],
    );
    for set in ["quantization.groups.0.state=8bit", "quantization.groups[0].state=8bit"] {
        assert_error(
            resolve("", &flags(set)),
            &["`quantization.groups` can only be set as a whole"],
        );
    }
}

#[test]
fn the_monitors_thresholds_count_only_where_they_can_be_crossed() {
    let set = "quantization.monitor.max_underflow=0.5 quantization.monitor.max_lost_updates=0.9";
    let monitor = run_with(&format!("{set} quantization.monitor.interval=7")).monitor.unwrap();
    let given = (monitor.interval, monitor.max_underflow, monitor.max_lost_updates);
    assert_eq!(given, (7, 0.5, 0.9));
    assert_eq!(idle_keys(&format!("{set} precision=fp16")), "");
    assert_eq!(idle_keys(set), "quantization.monitor.max_underflow");

    let off = format!("{set} precision=fp16 quantization.monitor.interval=0");
    assert_eq!(run_with(&off).monitor, None);
    assert_eq!(idle_keys(&off), "quantization.monitor.{max_underflow, max_lost_updates}");
}
