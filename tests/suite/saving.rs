//! Saved state: it resumes on any backend, and what does not fit is refused by name.

use std::collections::HashMap;
use std::path::Path;

use burn::module::{Module, ParamGroup};
use burn::tensor::Device;
use burn_lowbit::optim::Header;
use burn_lowbit::*;

use crate::modules::{Network, config, train};
use crate::optimizer::FORMATS;
use crate::support::*;

on_every_backend!(a_run_resumes_exactly_here_and_closely_on_another_backend);

fn save(network: &Network, optimizer: &Lowbit, folder: &Path) {
    network.valid().save_file(folder.join("model.bpk")).unwrap();
    optimizer.save(folder.join("state")).unwrap();
}

fn load(config: &LowbitConfig, folder: &Path, device: &Device) -> (Network, Lowbit) {
    let (network, optimizer) =
        config.init(Network::new(16, device).load_file(folder.join("model.bpk"))).unwrap();
    (network, optimizer.load(folder.join("state")).unwrap())
}

fn bytes(optimizer: &Lowbit) -> (Header, Vec<Vec<u8>>) {
    let tensors = optimizer.state_tensors().map(|(_, tensor)| tensor.to_data().as_bytes().to_vec());
    (optimizer.header(), tensors.collect())
}

fn a_run_resumes_exactly_here_and_closely_on_another_backend(target: &Target) {
    let (folder, host) = (tempfile::tempdir().unwrap(), Device::flex());
    for state in FORMATS {
        let config = config(Precision::Fp16).with_state(state);
        for (from, to) in [(&target.device, &host), (&host, &target.device)] {
            let (network, mut optimizer) = config.init(Network::new(16, from)).unwrap();
            let (network, _) = train(network, &mut optimizer, 0..10);
            assert!(
                (2..10).contains(&optimizer.updates()),
                "{} updates of 10",
                optimizer.updates()
            );
            save(&network, &optimizer, folder.path());
            let (saved, before) = (bytes(&optimizer), network.weights().concat());
            let (network, _) = train(network, &mut optimizer, 10..13);

            let (again, mut resumed) = load(&config, folder.path(), from);
            let (again, _) = train(again, &mut resumed, 10..13);
            assert!(again.weights() == network.weights() && bytes(&resumed) == bytes(&optimizer));

            let (moved, mut resumed) = load(&config, folder.path(), to);
            assert!(bytes(&resumed) == saved);
            let (moved, _) = train(moved, &mut resumed, 10..13);
            let change = |network: &Network| -> Vec<f32> {
                network.weights().concat().iter().zip(&before).map(|(a, b)| a - b).collect()
            };
            // FP16 rounds otherwise there, which may tip a code. A reset would be off by over half.
            let bound = if state == StateFormat::LogSpan4 { 0.25 } else { 0.05 };
            assert_close(&change(&moved), &change(&network), bound, &state.to_string());
        }
    }
}

#[test]
fn state_of_another_kind_is_refused_by_name() {
    let build =
        |config: LowbitConfig, width| config.init(Network::new(width, &Device::flex())).unwrap().1;
    let base = || config(Precision::Fp16);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    build(base(), 16).save(&path).unwrap();

    let mut lion = base();
    lion.rule = LionConfig::new().into();
    let cases = [
        (base().with_block_size(128), "input.weight", "block size 64, and this optimizer has 128"),
        (
            base().with_state(StateFormat::Dynamic8),
            "input.weight",
            "state format log_span8, and this optimizer has dynamic8",
        ),
        (
            base().with_min_quantized_len(4096),
            "input.weight",
            "state format log_span8, and this optimizer has float32",
        ),
        (
            base().with_weights(WeightFormat::Master),
            "input.bias",
            "weight format corrected, and this optimizer has master",
        ),
        (config(Precision::Bf16), "input.bias", "type F16, and this optimizer has BF16"),
        (lion, "header", "the rule AdamW, and this optimizer has Lion"),
    ];
    for (config, name, problem) in cases {
        let error = build(config, 16).load(&path).unwrap_err().to_string();
        assert_eq!(error, format!("optimizer state `{name}` was saved with {problem}"));
    }
    let error = build(base(), 17).load(&path).unwrap_err().to_string();
    assert!(error.ends_with("shape [16], and this optimizer has [17]"), "{error}");
}

#[test]
fn state_that_is_missing_or_left_over_is_refused_by_name() {
    let (_, optimizer) = config(Precision::Fp16).init(Network::new(16, &Device::flex())).unwrap();
    let refusal = |change: fn(&mut Header, &mut HashMap<String, burn::tensor::TensorData>)| {
        let mut header = optimizer.header();
        let mut tensors = optimizer.state_tensors().map(|(name, t)| (name, t.to_data())).collect();
        change(&mut header, &mut tensors);
        let error = optimizer.clone().restore(&header, |name| tensors.remove(name)).unwrap_err();
        error.to_string().replace("optimizer state ", "")
    };
    assert_eq!(
        refusal(|header, _| drop(header.parameters.remove("norm.beta"))),
        "`norm.beta` is missing"
    );
    assert_eq!(
        refusal(|_, tensors| drop(tensors.remove("input.weight.scales"))),
        "`input.weight.scales` is missing"
    );
    assert_eq!(
        refusal(|_, tensors| {
            tensors.insert("input.weight.codes".into(), tensors["input.weight.scales"].clone());
        }),
        "`input.weight.codes` is F32 [6], and should be U8 [256]"
    );
    assert_eq!(
        refusal(|header, _| {
            header.parameters.insert("extra".into(), header.parameters["norm.beta"].clone());
        }),
        "`extra` is for a parameter that this module lacks"
    );
    assert!(refusal(|header, _| header.version = 3).contains("format version 3"));
}

#[test]
fn a_file_that_is_not_whole_state_is_refused_by_name() {
    let (network, optimizer) =
        config(Precision::Fp16).init(Network::new(16, &Device::flex())).unwrap();
    let folder = tempfile::tempdir().unwrap();
    save(&network, &optimizer, folder.path());
    let whole = std::fs::read(folder.path().join("state")).unwrap();
    for (name, len) in [("empty", 0), ("short", 100), ("cut", whole.len() - 8)] {
        std::fs::write(folder.path().join(name), &whole[..len]).unwrap();
    }
    for name in ["absent", "empty", "short", "cut", "model.bpk"] {
        let file = folder.path().join(name);
        let error = optimizer.clone().load(&file).unwrap_err();
        assert!(matches!(&error, Error::File { path, .. } if *path == file), "{name}: {error}");
    }
    assert!(matches!(optimizer.save(folder.path().join("state/below")), Err(Error::File { .. })));
}

#[test]
fn a_parameter_that_was_frozen_when_saved_starts_afresh() {
    let folder = tempfile::tempdir().unwrap();
    let network =
        Network::new(16, &Device::flex()).freeze_group(ParamGroup::from_predicate("input"));
    let (network, mut optimizer) = config(Precision::Fp32).init(network).unwrap();
    let (network, _) = train(network, &mut optimizer, 0..3);
    save(&network, &optimizer, folder.path());

    let (network, mut optimizer) = load(&config(Precision::Fp32), folder.path(), &Device::flex());
    train(network, &mut optimizer, 3..4);
    let updates = |path: &str| optimizer.header().parameters[path].as_ref().unwrap().updates;
    assert_eq!(["input.weight", "output.weight"].map(updates), [1, 4]);
}
