//! A whole network in INT8: its size, and what it saves.

use std::ops::Range;
use std::path::Path;

use burn::module::{Module, Param};
use burn::tensor::{DType, Device, Int, Tensor};
use burn_lowbit::nn::{Embedding, Linear, LossHead};
use burn_lowbit::*;

use crate::support::*;

/// Its head is its table, and stands in the module a second time.
#[derive(Module, Debug)]
struct Network {
    tokens: Embedding,
    hidden: Linear,
    head: LossHead,
}

fn start() -> (Network, Lowbit) {
    let device = Device::flex().autodiff();
    let matrix =
        |shape, seed| Param::from_tensor((random(shape, seed, DType::F32, &device) / 4.0).detach());
    let tokens =
        Embedding { weight: matrix([24, 64], 1).into(), norm: None, group: Default::default() };
    let hidden =
        Linear::new(matrix([64, 64], 2), Some(Param::from_tensor(Tensor::zeros([64], &device))));
    let network = Network {
        head: LossHead::tied(&tokens),
        tokens,
        hidden: hidden.with_int8(&Int8Config::new().init(), "hidden"),
    };
    super::lean().with_min_quantized_len(100).with_precision(Precision::Bf16).init(network).unwrap()
}

fn train(
    (mut network, mut optimizer): (Network, Lowbit),
    steps: Range<u64>,
) -> ((Network, Lowbit), Vec<f32>) {
    let mut losses = Vec::new();
    for step in steps {
        let ids = |shift: u64| {
            let ids = Vec::from_iter((0..16).map(|i| ((step + i + shift) % 24) as i32));
            Tensor::<1, Int>::from_data(&ids[..], &Device::flex())
        };
        let mut sums = optimizer.begin_step(1);
        sums.backward(
            &network,
            network.head.loss(network.hidden.forward(network.tokens.rows(ids(0))), ids(1)),
        );
        let report;
        (network, report) = optimizer.step(3e-3, network, sums).unwrap();
        assert!(matches!(report.outcome, StepOutcome::Applied { copied: 0, .. }), "{report:?}");
        losses.push(report.loss as f32);
    }
    ((network, optimizer), losses)
}

fn load(folder: &Path) -> (Network, Lowbit) {
    let (network, optimizer) = start();
    (network.load_file(folder.join("model.bpk")), optimizer.load(folder.join("state")).unwrap())
}

#[test]
fn a_tied_network_learns_in_two_bytes_a_parameter_and_resumes_exactly() {
    let ((network, optimizer), first) = train(start(), 0..10);
    let (footprint, header) = (optimizer.footprint(), optimizer.header());
    let (matrices, rows) = (88 * 64, 88);
    assert_eq!(footprint.parameters, matrices + 64);
    assert_eq!(footprint.weights, matrices + 4 * rows + 3 * 2 * 64);
    assert_eq!(footprint.moments, matrices + 4 * (2 * rows + 2 * 65) + 8 * 64);
    assert_eq!(header.version, 2);

    let folder = tempfile::tempdir().unwrap();
    network.clone().save_file(folder.path().join("model.bpk")).unwrap();
    optimizer.save(folder.path().join("state")).unwrap();
    let (_, later) = train((network, optimizer), 10..40);
    assert_eq!(train(load(folder.path()), 10..40).1, later);
    assert!(later[29] < first[0] / 4.0, "{first:?} {later:?}");
}

/// Every later release must pass this with the files as they are. They are that network after ten steps.
#[test]
fn state_of_version_2_goes_on_as_it_did() {
    let stored = load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/state-v2/lean"));
    let then = [2.73256, 2.65686, 2.61868, 2.57577, 2.52159, 2.47982, 2.41195, 2.34282];
    assert_close(&train(stored, 10..18).1, &then, 1e-3, "the losses");
}

#[test]
fn state_of_another_form_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let ((network, optimizer), file) = (start(), folder.path().join("state"));
    optimizer.save(&file).unwrap();
    let config = super::lean().with_min_quantized_len(100).with_precision(Precision::Bf16);
    let (_, full) = config.with_second_moment(SecondMoment::Full).init(network).unwrap();
    let error = full.load(file).unwrap_err().to_string();
    assert!(error.contains("second moment that is factored"), "{error}");
}
