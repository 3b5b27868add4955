//! Modules of every kind: frozen, shared and unused parameters, any rank, groups.

use burn::module::{Lora, Module, Param, ParamGroup};
use burn::nn::{LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::tensor::{DType, Device, Int, Tensor};
use burn_lowbit::*;
use lowbit_kernels::{Norm, backward_from, linear, normalize};

use crate::support::*;

on_every_backend!(
    a_network_learns_in_every_precision_with_a_layer_in_fp32,
    parameters_of_any_rank_are_stepped,
    a_precision_that_the_device_lacks_is_refused,
    a_stable_embedding_is_normalised_and_keeps_32_bit_state,
);

#[derive(Module, Debug)]
pub struct Network {
    pub input: Linear,
    pub norm: LayerNorm,
    pub output: Linear,
}

impl Network {
    pub fn new(width: usize, device: &Device) -> Self {
        let device = if device.is_autodiff() { device.clone() } else { device.clone().autodiff() };
        let linear = |inputs, outputs, seed| Linear {
            weight: Param::from_tensor(
                (random([inputs, outputs], seed, DType::F32, &device) / 8).detach(),
            ),
            bias: Some(Param::from_tensor(Tensor::zeros([outputs], &device))),
        };
        let norm = LayerNormConfig::new(width).init(&device);
        Self { input: linear(8, width, 1), norm, output: linear(width, 1, 2) }
    }

    /// How far it is from the product of the first two of each sample's eight values. It keeps to
    /// our own kernels: Burn's products and sums are slow to tune on a software device, or crash it.
    pub fn loss(&self, x: Tensor<2>) -> Tensor<1> {
        let layer = |layer: &Linear, x: Tensor<2>| {
            let (weight, bias) = (layer.weight.val(), layer.bias.as_ref().unwrap().val());
            linear(x.cast(weight.dtype()), weight.transpose(), Some(bias)).cast(DType::F32)
        };
        let [samples, _] = x.dims();
        let goal = x.clone().narrow(1, 0, 1) * x.clone().narrow(1, 1, 1);
        let [gamma, beta] = self.gains();
        let hidden = normalize(layer(&self.input, x), gamma, Some(beta), Norm::layer(1e-5));
        let errors = (layer(&self.output, hidden.square()) - goal).reshape([1, samples]);
        linear(errors.clone(), errors / samples as f32, None).reshape([1])
    }

    fn gains(&self) -> [Tensor<1>; 2] {
        [self.norm.gamma.val(), self.norm.beta.as_ref().unwrap().val()]
    }

    pub fn weights(&self) -> Vec<Vec<f32>> {
        let matrices = [&self.input, &self.output].map(|layer| values(&layer.weight.val()));
        [matrices, self.gains().map(|vector| values(&vector))].concat()
    }
}

/// Quantises the network's small tensors too, and keeps its norm in FP32. In FP16 its first steps
/// overflow.
pub fn config(precision: Precision) -> LowbitConfig {
    let norm = Group::new(ParamGroup::from_predicate("norm")).with_precision(Some(Precision::Fp32));
    let too_high = LossScalerConfig::new().with_initial(262_144.0).with_hysteresis(1);
    LowbitConfig::new(AdamWConfig::new())
        .with_precision(precision)
        .with_loss_scale((precision == Precision::Fp16).then_some(too_high))
        .with_min_quantized_len(100)
        .with_block_size(64)
        .with_group(norm)
}

/// Takes a step on each seed's batch, and returns the losses.
pub fn train(
    mut network: Network,
    optimizer: &mut Lowbit,
    seeds: impl IntoIterator<Item = u64>,
) -> (Network, Vec<f32>) {
    let mut losses = Vec::new();
    for seed in seeds {
        let mut sums = optimizer.begin_step(1);
        sums.backward(
            &network,
            network.loss(random([32, 8], seed, DType::F32, &network.devices()[0])),
        );
        let report;
        (network, report) = optimizer.step(0.01, network, sums).unwrap();
        losses.push(report.loss as f32);
    }
    (network, losses)
}

fn a_network_learns_in_every_precision_with_a_layer_in_fp32(target: &Target) {
    for &dtype in target.dtypes {
        let config = config(precision(dtype));
        let (network, mut optimizer) = config.init(Network::new(16, &target.device)).unwrap();
        let (network, losses) = train(network, &mut optimizer, 0..80);
        let [first, last] = [&losses[..10], &losses[70..]].map(|losses| losses.iter().sum::<f32>());
        assert!(last < first / 4.0, "{dtype:?}: from {first} to {last}");
        assert_eq!([network.input.weight.dtype(), network.norm.gamma.dtype()], [dtype, DType::F32]);
    }
}

fn parameters_of_any_rank_are_stepped(target: &Target) {
    fn ones<const D: usize>(shape: [usize; D], device: &Device) -> Param<Tensor<D>> {
        Param::from_tensor(Tensor::ones(shape, &device.clone().autodiff()))
    }
    let device = &target.device;
    let module = (
        ones([1], device),
        ones([3, 5, 7], device),
        ones([2, 3, 1, 5, 7], device),
        ones([0, 3], device),
    );
    let config = LowbitConfig::new(AdamConfig::new())
        .with_precision(Precision::Fp16)
        .with_min_quantized_len(0)
        .with_block_size(64);
    let (module, mut optimizer) = config.init(module).unwrap();
    let mut sums = optimizer.begin_step(1);
    sums.add(&module.0, module.0.val().inner());
    sums.add(&module.1, module.1.val().inner());
    sums.add(&module.2, module.2.val().inner());
    sums.add(&module.3, module.3.val().inner());
    let (module, _) = optimizer.step(0.25, module, sums).unwrap();
    let moved =
        [values(&module.0.val()), values(&module.1.val()), values(&module.2.val())].concat();
    assert_eq!(moved, [0.75; 1 + 105 + 210]);
}

fn a_precision_that_the_device_lacks_is_refused(target: &Target) {
    for &dtype in ALL_TYPES {
        let outcome = config(precision(dtype)).init(Network::new(4, &target.device)).map(drop);
        let runs = target.dtypes.contains(&dtype);
        assert_eq!(outcome, if runs { Ok(()) } else { Err(Error::UnsupportedType(dtype)) });
        assert_eq!(precision(dtype).runs_on(&target.device), runs);
    }
}

fn a_stable_embedding_is_normalised_and_keeps_32_bit_state(target: &Target) {
    let device = target.device.clone().autodiff();
    let module = (
        StableEmbeddingConfig::new(100, 64).init(&device),
        LinearConfig::new(64, 64).init(&device),
    );
    let table = values(&module.0.weight.val());
    let largest = table.iter().fold(0f32, |max, x| max.max(x.abs()));
    assert!((0.99..=1.0).contains(&(largest / (6f32 / 164.0).sqrt())), "Xavier's bound: {largest}");

    let (module, mut optimizer) = LowbitConfig::new(AdamConfig::new()).init(module).unwrap();
    let format = |path: &str| optimizer.header().parameters[path].as_ref().unwrap().state;
    assert_eq!(["0.weight", "1.weight"].map(format), [StateFormat::Float32, StateFormat::LogSpan8]);

    let output = module.0.forward(Tensor::<2, Int>::from_data([[7]], &device));
    let row = &table[7 * 64..8 * 64];
    let mean = row.iter().sum::<f32>() / 64.0;
    let deviation = (row.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / 64.0 + 1e-5).sqrt();
    let expected: Vec<f32> = row.iter().map(|x| (x - mean) / deviation).collect();
    assert_close(&values(&output), &expected, 1e-6, "the row");

    let mut sums = optimizer.begin_step(1);
    let grad = random([1, 1, 64], 1, DType::F32, &target.device);
    sums.collect(&module, &mut backward_from(output, grad));
    let (module, _) = optimizer.step(0.1, module, sums).unwrap();
    for (i, (after, before)) in values(&module.0.weight.val()).iter().zip(&table).enumerate() {
        assert_eq!(after != before, i / 64 == 7);
    }
}

#[test]
fn frozen_parameters_get_state_only_once_they_are_unfrozen() {
    let network =
        Network::new(16, &Device::flex()).freeze_group(ParamGroup::from_predicate("input"));
    let (network, mut optimizer) = config(Precision::Fp16).init(network).unwrap();
    let start = network.weights();
    let (network, _) = train(network, &mut optimizer, 0..10);
    assert!(network.weights()[0] == start[0] && network.weights()[1] != start[1]);
    assert_eq!(optimizer.footprint().parameters, 2 * 16 + 17);

    let (network, _) = train(network.unfreeze(), &mut optimizer, 10..20);
    assert!(network.weights()[0] != start[0]);
    let updates = |path: &str| optimizer.header().parameters[path].as_ref().unwrap().updates;
    assert!((1..=10).contains(&updates("input.weight")));
    assert!(updates("output.weight") == optimizer.updates() && optimizer.updates() > 10);
}

#[test]
fn lora_trains_its_adapters_alone() {
    let device = Device::flex().autodiff();
    let layer = LinearConfig::new(8, 8).init(&device).apply_lora(Lora::new(2, 4.0));
    let config = LowbitConfig::new(AdamWConfig::new()).with_precision(Precision::Bf16);
    let (mut layer, mut optimizer) = config.init(layer).unwrap();
    let (base, mut losses) = (values(&layer.weight.base()), Vec::new());
    for _ in 0..30 {
        let output = layer.forward(Tensor::<2>::ones([1, 8], (&device, DType::BF16)));
        let mut sums = optimizer.begin_step(1);
        sums.backward(&layer, output.cast(DType::F32).square().mean());
        let report;
        (layer, report) = optimizer.step(0.01, layer, sums).unwrap();
        losses.push(report.loss);
    }
    assert!(losses[29] < losses[0] / 2.0, "{losses:?}");
    assert_eq!(values(&layer.weight.base()), base);
}

type Vectors = Vec<Param<Tensor<1>>>;

fn vectors(lens: &[usize]) -> Vectors {
    lens.iter()
        .map(|&len| Param::from_tensor(Tensor::ones([len], &Device::flex().autodiff())))
        .collect()
}

#[test]
fn a_parameter_in_two_places_is_stepped_once_and_is_in_either_ones_group() {
    let shared = vectors(&[1]).remove(0);
    let config = LowbitConfig::new(AdamWConfig::new())
        .with_precision(Precision::Bf16)
        .with_group(Group::new(ParamGroup::from_path("1")).with_weight_decay(Some(1.0)));
    let (mut module, mut optimizer) = config.init(vec![shared.clone(), shared]).unwrap();
    for expected in [0.5, 0.125] {
        let mut sums = optimizer.begin_step(1);
        sums.backward(&module, module[0].val() + module[1].val() * 2);
        let report;
        (module, report) = optimizer.step(0.25, module, sums).unwrap();
        assert!(matches!(report.outcome, StepOutcome::Applied { gradient_norm: 3.0, .. }));
        assert_eq!([values(&module[0].val()), values(&module[1].val())], [[expected]; 2]);
        // Burn's records and `fork` untie the two, and keep their one id.
        module = module.clone().load_record(module.into_record());
    }
}

#[test]
fn later_groups_win_setting_by_setting_and_an_unused_parameter_is_left_alone() {
    let group = |paths: &[&str]| Group::new(ParamGroup::from_paths(paths.to_vec()));
    let config = LowbitConfig::new(AdamWConfig::new().with_weight_decay(0.5))
        .with_group(
            group(&["1", "2"]).with_weight_decay(Some(0.0)).with_state(Some(StateFormat::LogSpan4)),
        )
        .with_group(group(&["2"]).with_state(Some(StateFormat::Float32)));
    let (module, mut optimizer) = config.init(vectors(&[4096, 4096, 4096, 4095])).unwrap();
    let formats: Vec<_> =
        optimizer.header().parameters.into_values().flatten().map(|p| p.state).collect();
    use StateFormat::*;
    assert_eq!(formats, [LogSpan8, LogSpan4, Float32, Float32]);

    let mut sums = optimizer.begin_step(1);
    sums.backward(&module, (module[0].val() + module[1].val() + module[2].val()).sum());
    let mut rates = ModuleLrScheduler::new(0.1).with_group(ParamGroup::from_path("2"), 0.2);
    let (module, _) = optimizer.step(rates.step(), module, sums).unwrap();
    let firsts: Vec<f32> = module.iter().map(|vector| values(&vector.val())[0]).collect();
    assert_close(&firsts, &[0.85, 0.9, 0.8, 1.0], 1e-6, "weights");
}

#[test]
fn a_group_with_its_own_rule_and_rate_steps_as_that_rule_would_alone_and_resumes() {
    let lion = LionConfig::new().with_weight_decay(0.5);
    let own = Group::new(ParamGroup::from_path("1")).with_rule(Some(lion.into()));
    let mixed = LowbitConfig::new(AdamWConfig::new()).with_group(own.with_lr_scale(Some(0.25)));
    let run = |config: &LowbitConfig, lr| {
        let (mut module, mut optimizer) = config.init(vectors(&[5000, 5000])).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        for seed in 0..4 {
            let mut sums = optimizer.begin_step(1);
            module
                .iter()
                .for_each(|it| sums.add(it, random([5000], seed, DType::F32, &Device::flex())));
            (module, _) = optimizer.step(lr, module, sums).unwrap();
            optimizer.save(&file).unwrap();
            optimizer = config.init(module.clone()).unwrap().1.load(&file).unwrap();
        }
        (module.iter().map(|it| values(&it.val())).collect::<Vec<_>>(), file)
    };
    let (both, file) = run(&mixed, 0.5);
    assert!(both[0] == run(&LowbitConfig::new(AdamWConfig::new()), 0.5).0[0]);
    assert!(both[1] == run(&LowbitConfig::new(lion), 0.125).0[1]);

    let (_, other) = LowbitConfig::new(AdamWConfig::new()).init(vectors(&[5000, 5000])).unwrap();
    let refusal = other.load(&file).unwrap_err().to_string();
    assert!(
        refusal.starts_with("optimizer state `1` was saved with") && refusal.contains("Lion"),
        "{refusal}"
    );
}

#[test]
fn a_module_that_cannot_be_trained_so_is_refused() {
    let adam = || LowbitConfig::new(AdamConfig::new());
    let refusal =
        |config: LowbitConfig, module: Vectors| config.init(module).unwrap_err().to_string();
    assert_eq!(
        refusal(adam().with_group(Group::new(ParamGroup::from_path("bais"))), vectors(&[1])),
        "group 0 matches no parameter; their paths look like `0`"
    );
    assert_eq!(
        refusal(
            adam().with_precision(Precision::Fp16).with_weights(WeightFormat::Stochastic),
            vectors(&[1])
        ),
        "parameter `0` is F16, and stochastic weights are for BF16 only"
    );
    let doubles = Tensor::ones([1], (&Device::flex().autodiff(), DType::F64));
    assert_eq!(
        refusal(adam(), vec![Param::from_tensor(doubles)]),
        "parameter `0` is F64, and only FP32, FP16 and BF16 are trained"
    );
    let tied = vectors(&[1]).remove(0);
    assert!(
        refusal(adam(), vec![tied.clone(), tied.no_grad()])
            .starts_with("parameter `1` has the id of `0`")
    );
    assert!(refusal(adam(), vectors(&[1]).valid()).contains("autodiff device"));
}

#[test]
fn a_step_that_cannot_work_changes_nothing_and_returns_the_module() {
    let config = LowbitConfig::new(AdamConfig::new()).with_precision(Precision::Bf16);
    let (module, mut optimizer) = config.init(vectors(&[2, 2])).unwrap();
    let mut refusal = |lr: f64, micro_batches, stepped: Vectors, differentiated: &Vectors| {
        let mut sums = optimizer.begin_step(micro_batches);
        let terms = differentiated.iter().map(|vector| vector.val().cast(DType::F32).sum());
        if let Some(loss) = terms.reduce(|a, b| a + b) {
            sums.backward(differentiated, loss);
        }
        let failed = optimizer.step(lr, stepped, sums).unwrap_err();
        assert_eq!((values(&failed.module[0].val()), optimizer.updates()), (vec![1.0; 2], 0));
        failed.to_string()
    };
    assert!(
        refusal(0.1, 1, module.clone(), &Vec::new()).starts_with("no parameter has a gradient")
    );
    assert_eq!(
        refusal(f64::NAN, 1, module.clone(), &module),
        "`lr` is NaN, and must be at least 0"
    );
    assert_eq!(refusal(0.1, 2, module.clone(), &module), "a step of 2 micro batches was given 1");
    assert!(refusal(0.1, 1, module.clone(), &vectors(&[2])).contains("another module's"));
    let longer = [module.clone(), vectors(&[2])].concat();
    assert!(refusal(0.1, 1, longer.clone(), &longer).starts_with("parameter `2` was not in"));
    let changed = [module[..1].to_vec(), vectors(&[2])].concat();
    assert_eq!(
        refusal(0.1, 1, changed.clone(), &changed),
        "parameter `1` is F32 [2], and `init` left it BF16 [2]"
    );
}
