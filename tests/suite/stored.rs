//! State that commit e43d725 saved. Every later release must pass this with the files as they are.
//!
//! Each folder has the network of `modules` after ten steps, or one epoch of the Learner, and in
//! `later.bpk` its weights after three more steps, or a second epoch.

use std::fs;
use std::path::{Path, PathBuf};

use burn::module::Module;
use burn::tensor::Device;
use burn_lowbit::*;

use crate::learner::{launch, training};
use crate::modules::{Network, config, train};
use crate::support::*;

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/state-v1").join(name)
}

fn network(file: PathBuf) -> Network {
    Network::new(16, &Device::flex()).load_file(file)
}

/// Compares how far the weights have come from `start`. Lost moments would be off by over half.
#[track_caller]
fn assert_went_on_alike(start: PathBuf, ours: &Network, theirs: PathBuf) {
    let start = network(start).weights().concat();
    let change = |network: &Network| -> Vec<f32> {
        network.weights().concat().iter().zip(&start).map(|(a, b)| a - b).collect()
    };
    assert_close(&change(ours), &change(&network(theirs.clone())), 1e-3, &format!("{theirs:?}"));
}

#[test]
fn state_of_version_1_goes_on_as_it_did() {
    for (name, precision, weights, state) in [
        ("fp16-corrected-8bit", Precision::Fp16, WeightFormat::Corrected, StateFormat::LogSpan8),
        ("fp16-master-bnb", Precision::Fp16, WeightFormat::Master, StateFormat::Dynamic8),
        ("bf16-stochastic-4bit", Precision::Bf16, WeightFormat::Stochastic, StateFormat::LogSpan4),
        ("fp32", Precision::Fp32, WeightFormat::Master, StateFormat::Float32),
    ] {
        let (folder, config) =
            (stored(name), config(precision).with_weights(weights).with_state(state));
        let (model, optimizer) = config.init(network(folder.join("model.bpk"))).unwrap();
        let (model, _) = train(model, &mut optimizer.load(folder.join("state")).unwrap(), 10..13);
        assert_went_on_alike(folder.join("model.bpk"), &model, folder.join("later.bpk"));
    }
}

#[test]
fn a_learners_checkpoint_of_version_1_goes_on_as_it_did() {
    let (folder, copy) = (stored("learner"), tempfile::tempdir().unwrap());
    fs::create_dir(copy.path().join("checkpoint")).unwrap();
    for file in folder.join("checkpoint").read_dir().unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join("checkpoint").join(file.file_name())).unwrap();
    }
    let training = training(copy.path(), 2).with_default_checkpointers().checkpoint(1);
    let model = launch(training, &config(Precision::Fp16), Network::new(16, &Device::flex())).model;
    let start = folder.join("checkpoint/model-1.bpk");
    assert_went_on_alike(start, &model.into_inner().unwrap(), folder.join("later.bpk"));
}
