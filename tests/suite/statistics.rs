//! Layers with running statistics, in a model of 16 bits.

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataset::InMemDataset;
use burn::module::{Module, Param, ParamGroup, RunningState};
use burn::nn::{BatchNorm, BatchNormConfig, Linear};
use burn::tensor::{DType, Device, Tensor};
use burn::train::checkpoint::KeepLastNCheckpoints;
use burn::train::{InferenceStep, SupervisedTraining};
use burn_lowbit::*;

use crate::learner::Seeds;
use crate::support::*;

const NARROW: [(Precision, DType); 2] =
    [(Precision::Fp16, DType::F16), (Precision::Bf16, DType::BF16)];

#[derive(Module, Debug)]
struct Normed {
    norm: BatchNorm,
    head: Linear,
}

impl Normed {
    fn new() -> Self {
        let device = Device::flex().autodiff();
        let weight = Param::from_tensor(Tensor::full([4, 1], 0.25, &device));
        // At this momentum, FP16 stalls 5% short of a mean of 2, and BF16 far sooner.
        let norm = BatchNormConfig::new(4).with_momentum(0.01).init(&device);
        Self { norm, head: Linear { weight, bias: None } }
    }

    fn loss(&self, x: Tensor<2>) -> Tensor<1> {
        let x = self.norm.forward(x.cast(self.norm.gamma.dtype()));
        let output = self.head.forward(x.cast(self.head.weight.dtype()));
        (output.cast(DType::F32) - 0.5).square().mean()
    }

    fn statistics(&self) -> [Tensor<1>; 2] {
        let norm = self.norm.valid();
        [norm.running_mean.value(), norm.running_var.value()]
    }

    fn numbers(&self) -> Vec<Vec<f32>> {
        let parameters = [self.norm.gamma.val(), self.norm.beta.val()];
        self.statistics().iter().chain(&parameters).map(values).collect()
    }
}

impl LossStep for Normed {
    type Input = Tensor<2>;
    type Output = ();

    fn step(&self, x: Tensor<2>) -> (Tensor<1>, ()) {
        (self.loss(x.narrow(1, 0, 4)), ())
    }
}

impl InferenceStep for Normed {
    type Input = Tensor<2>;
    type Output = ();

    fn step(&self, x: Tensor<2>) {
        assert!(values(&self.loss(x.narrow(1, 0, 4)))[0].is_finite());
    }
}

/// With a mean of 2 and a variance of 1 in each column.
fn batch() -> Tensor<2> {
    Tensor::from_data([[1.0; 4], [3.0; 4]], &Device::flex().autodiff())
}

fn train(mut model: Normed, optimizer: &mut Lowbit, steps: usize) -> Normed {
    for _ in 0..steps {
        let mut sums = optimizer.begin_step(1);
        sums.backward(&model, model.loss(batch()));
        (model, _) = optimizer.step(0.01, model, sums).unwrap();
    }
    model
}

fn config(precision: Precision) -> LowbitConfig {
    let scale = Some(LossScalerConfig::fixed(8.0));
    LowbitConfig::new(AdamWConfig::new()).with_precision(precision).with_loss_scale(scale)
}

fn with_narrow_norm(precision: Precision) -> LowbitConfig {
    let norm = Group::new(ParamGroup::from_predicate("norm"));
    config(precision).with_group(norm.with_precision(Some(precision)))
}

#[test]
fn running_statistics_stay_in_fp32_and_lose_no_step() {
    for (precision, dtype) in NARROW {
        let (model, mut optimizer) = config(precision).init(Normed::new()).unwrap();
        let model = train(model, &mut optimizer, 600);
        assert_eq!((model.head.weight.dtype(), optimizer.updates()), (dtype, 600));
        assert_eq!(optimizer.header().parameters["norm.running_mean"], None);
        let [mean, variance] = model.statistics();
        assert_eq!([mean.dtype(), variance.dtype()], [DType::F32; 2]);
        assert_close(&values(&mean), &[2.0 * (1.0 - 0.99f32.powi(600)); 4], 1e-6, "the mean");
        assert_close(&values(&variance), &[1.0; 4], 1e-6, "the variance");
        assert!(values(&model.valid().loss(batch().inner()))[0] < 0.01);
    }
}

#[test]
fn any_layer_with_a_running_state_stays_in_fp32_and_a_frozen_one_does_not() {
    #[derive(Module, Debug)]
    struct Centred {
        gain: Param<Tensor<1>>,
        centre: RunningState<Tensor<1>>,
        inner: Linear,
    }
    let ones = || Tensor::ones([4], &Device::flex().autodiff());
    let (gain, centre) = (Param::from_tensor(ones()), RunningState::new(ones()));
    let module = Centred { gain, centre, inner: Normed::new().head.no_grad() };
    let (module, _) = config(Precision::Fp16).init(module).unwrap();
    let types = [module.gain.dtype(), module.centre.value().dtype(), module.inner.weight.dtype()];
    assert_eq!(types, [DType::F32, DType::F32, DType::F16]);
}

#[test]
fn a_norm_that_was_saved_in_16_bits_resumes_exactly_without_its_group() {
    for (precision, dtype) in NARROW {
        let folder = tempfile::tempdir().unwrap();
        let [weights, state] = ["model.bpk", "state.bpk"].map(|name| folder.path().join(name));
        let (model, mut optimizer) = with_narrow_norm(precision).init(Normed::new()).unwrap();
        let model = train(model, &mut optimizer, 5);
        assert_eq!(model.statistics()[0].dtype(), dtype);
        model.clone().save_file(&weights).unwrap();
        optimizer.save(&state).unwrap();
        let expected = train(model, &mut optimizer, 5).numbers();

        let loaded_first = config(precision).init(Normed::new().load_file(&weights)).unwrap();
        let (model, optimizer) = config(precision).init(Normed::new()).unwrap();
        for (model, optimizer) in [loaded_first, (model.load_file(&weights), optimizer)] {
            let mut optimizer = optimizer.load(&state).unwrap();
            assert_eq!(train(model, &mut optimizer, 5).numbers(), expected);
        }
    }
}

#[test]
fn the_learner_resumes_a_norm_in_the_type_that_it_was_saved_in() {
    let loader =
        || DataLoaderBuilder::new(Seeds).batch_size(1).build(InMemDataset::new(vec![1, 2]));
    for saved in [with_narrow_norm(Precision::Fp16), config(Precision::Fp16)] {
        let folder = tempfile::tempdir().unwrap();
        let run = |config: &LowbitConfig, resumes| {
            let training = SupervisedTraining::new(folder.path(), loader(), loader())
                .with_application_logger(None)
                .with_default_checkpointers()
                .with_checkpointing_strategy(KeepLastNCheckpoints::new(2))
                .num_epochs(2);
            let training = if resumes { training.checkpoint(1) } else { training };
            let learner = config.learner(Normed::new(), 0.01, training.interrupter()).unwrap();
            training.launch(learner).model.into_inner().unwrap().numbers()
        };
        let expected = run(&saved, false);
        assert_eq!(run(&config(Precision::Fp16), true), expected);
    }
}
