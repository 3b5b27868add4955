//! burn-lowbit's INT8 layers, in a loop of a user's own.

use burn::module::{Module, Param, ParamGroup};
use burn::nn::Linear;
use burn::tensor::{DType, Device, Tensor};
use burn_lowbit::monitor::Remedy;
use burn_lowbit::*;

use crate::support::*;

on_every_backend!(
    an_int8_layer_learns_and_skips_a_step_that_overflows,
    an_adapter_learns_over_a_base_that_never_changes,
    the_monitor_names_a_layer_that_int8_distorts,
);

fn dense(seed: u64, device: &Device) -> Linear {
    let device = device.clone().autodiff();
    Linear {
        weight: Param::from_tensor(
            random([32, 16], seed, DType::F32, &device).inner().div_scalar(8).autodiff(),
        ),
        bias: Some(Param::from_tensor(random([16], seed + 1, DType::F32, &device))),
    }
}

fn config() -> LowbitConfig {
    LowbitConfig::new(AdamWConfig::new())
        .with_precision(Precision::Fp16)
        .with_loss_scale(Some(LossScalerConfig::fixed(64.0)))
}

/// One step towards outputs of zero. Burn's reductions crash Mesa, so the loss is taken without.
fn step<M: Module>(
    optimizer: &mut Lowbit,
    module: M,
    forward: impl Fn(&M) -> Tensor<2>,
) -> (M, StepReport, f32) {
    let (mut sums, output) = (optimizer.begin_step(1), forward(&module));
    let squares = values(&output).iter().map(|value| value * value).sum();
    sums.collect(&module, &mut lowbit_kernels::backward_from(output.clone(), output.inner()));
    let (module, report) = optimizer.step(0.03, module, sums).unwrap();
    (module, report, squares)
}

fn an_int8_layer_learns_and_skips_a_step_that_overflows(target: &Target) {
    let layer = Int8Config::new().init().linear("layer", dense(1, &target.device));
    let (mut layer, mut optimizer) = config().init(layer).unwrap();
    let x = random([12, 32], 3, DType::F16, &target.device);
    let mut losses = [0.0; 12];
    for loss in &mut losses {
        (layer, _, *loss) = step(&mut optimizer, layer, |layer| layer.forward(x.clone()));
    }
    assert!(losses[11] < losses[0] / 4.0, "{losses:?}");

    let mut bad = values(&x);
    bad[40] = f32::INFINITY;
    let (bad, before) =
        (tensor(&bad, [12, 32], DType::F16, &target.device), values(&layer.weight.val()));
    let (layer, report, _) = step(&mut optimizer, layer, |layer| layer.forward(bad.clone()));
    assert_eq!(report.outcome, StepOutcome::Skipped { parameter: "weight".into() });
    assert_eq!(values(&layer.weight.val()), before);
}

fn an_adapter_learns_over_a_base_that_never_changes(target: &Target) {
    let mut base = FrozenLinear::new(dense(1, &target.device), Some(OUTLIER_THRESHOLD));
    let matrix = base.weight.matrix();
    let device = target.device.clone().autodiff();
    let [a, b] = [
        tensor(&noise(128, 5), [4, 32], DType::F32, &device),
        tensor(&[0.0; 64], [16, 4], DType::F32, &device),
    ];
    base.lora = Some(Lora::new(Param::from_tensor(a), Param::from_tensor(b), 2.0));
    let (mut layer, mut optimizer) = config().init(base).unwrap();
    assert_eq!(optimizer.footprint().parameters, 4 * (32 + 16));

    let x = random([4, 32], 3, DType::F16, &target.device);
    let mut losses = [0.0; 20];
    for loss in &mut losses {
        (layer, _, *loss) = step(&mut optimizer, layer, |layer| layer.forward(x.clone()));
    }
    assert!(losses[19] < losses[0] / 4.0, "{losses:?}");
    assert_eq!(layer.weight.matrix().codes(), matrix.codes());
    assert_eq!(values(&layer.weight.matrix().scales()), values(&matrix.scales()));

    let Linear { weight, bias } = layer.merged();
    let wide = lowbit_kernels::convert(x.clone(), DType::F32);
    let merged =
        lowbit_kernels::linear(wide, weight.val().transpose(), bias.map(|bias| bias.val()));
    assert_close(&values(&layer.forward(x)), &values(&merged), 0.02, "the merged layer");
}

fn the_monitor_names_a_layer_that_int8_distorts(target: &Target) {
    let int8 = Int8Config::new().with_skip(Some(ParamGroup::from_path("2.weight"))).init();
    let mut layers: Vec<_> =
        ["0", "1", "2"].map(|path| int8.linear(path, dense(1, &target.device))).into();
    // All that matters to these weights is rounded away beside an input that they ignore.
    let mut weights = noise(32 * 16, 1);
    weights[..16].fill(0.0);
    for layer in &mut layers[1..] {
        let weight =
            tensor(&weights, [32, 16], DType::F32, &target.device).autodiff().require_grad();
        layer.weight = layer.weight.clone().map(|_| weight);
    }
    let mut spiked = noise(8 * 32, 2);
    spiked.iter_mut().step_by(32).for_each(|value| *value = 300.0);
    let inputs = [noise(8 * 32, 2), spiked.clone(), spiked]
        .map(|x| tensor(&x, [8, 32], DType::F16, &target.device));

    let watched = config().with_monitor(Some(MonitorConfig::new())).with_watched_int8(Some(int8));
    let (layers, mut optimizer) = watched.init(layers).unwrap();
    let (_, report, _) = step(&mut optimizer, layers, |layers| {
        let outputs = layers.iter().zip(&inputs).map(|(layer, x)| layer.forward(x.clone()));
        outputs.reduce(lowbit_kernels::add).unwrap()
    });
    let tensors = report.reading.unwrap().tensors;
    let error = |name| tensors.iter().find(|tensor| tensor.name == name).unwrap().int8_output_error;
    assert!((1e-3..0.02).contains(&error("0.weight").unwrap()), "{tensors:?}");
    assert_eq!((error("1.weight"), error("2.weight"), error("1.bias")), (Some(1.0), None, None));
    let warning = report.warnings.iter().find(|it| it.symptom == Symptom::Int8Error).unwrap();
    assert_eq!(
        (&*warning.parameter, warning.others, warning.remedy),
        ("1.weight", 0, Remedy::SkipInt8)
    );
}

#[test]
fn records_hold_every_code_and_pass_between_dense_and_int8_layers() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::flex());
    let path = folder.path().join("layer.bpk");
    let x = random([2, 3, 32], 9, DType::F32, &device);
    let frozen = |seed| {
        FrozenLinear::new(dense(seed, &device), None).with_lora(&LoraConfig::new(2)).unwrap()
    };
    frozen(1).save_file(&path).unwrap();
    let loaded = frozen(5).load_file(&path);
    assert_eq!(values(&loaded.forward(x.clone())), values(&frozen(1).forward(x.clone())));

    let int8 = Int8Config::new().init().linear("", dense(5, &device));
    let int8 = int8.load_record(dense(1, &device).into_record());
    assert_close(
        &values(&int8.forward(x.clone())),
        &values(&dense(1, &device).forward(x)),
        0.01,
        "a layer",
    );
    assert!(LoraConfig::new(0).init(4, 4, &device).is_err());
}
