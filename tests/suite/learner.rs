//! Burn's stock `Learner`, with its own loop, checkpointer and schedulers.

use std::path::Path;

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::{Dataset, DatasetError, InMemDataset};
use burn::module::Module;
use burn::optim::GradientsParams;
use burn::optim::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::tensor::{DType, Device, Tensor};
use burn::train::{
    ExecutionStrategy, InferenceStep, Interrupter, Learner, LearningResult, MultiDeviceOptim,
    SupervisedTraining, TrainingStrategy,
};
use burn_lowbit::*;

use crate::modules::{Network, config, train};
use crate::support::*;

on_every_backend!(the_checkpointer_resumes_exactly);

impl LossStep for Network {
    type Input = Tensor<2>;
    type Output = ();

    fn step(&self, x: Tensor<2>) -> (Tensor<1>, ()) {
        (self.loss(x), ())
    }
}

impl InferenceStep for Network {
    type Input = Tensor<2>;
    type Output = ();

    fn step(&self, x: Tensor<2>) {
        assert!(values(&self.loss(x))[0].is_finite());
    }
}

/// An item is the seed of a whole batch.
pub struct Seeds;

impl Batcher<u64, Tensor<2>> for Seeds {
    fn batch(&self, seeds: Vec<u64>, device: &Device) -> Tensor<2> {
        random([32, 8], seeds[0], DType::F32, device)
    }
}

type Model = LowbitModel<Network>;

/// Epochs of eight steps.
pub fn training(folder: &Path, epochs: usize) -> SupervisedTraining<Model> {
    let loader =
        |seeds| DataLoaderBuilder::new(Seeds).batch_size(1).build(InMemDataset::new(seeds));
    SupervisedTraining::new(folder, loader((0..8).collect()), loader(vec![9]))
        .with_application_logger(None)
        .num_epochs(epochs)
}

fn learner(config: &LowbitConfig, network: Network, interrupter: Interrupter) -> Learner<Model> {
    let schedule = LinearLrSchedulerConfig::new(0.02, 0.001, 16).init().unwrap();
    config.learner(network, schedule, interrupter).unwrap()
}

pub fn launch(
    training: SupervisedTraining<Model>,
    config: &LowbitConfig,
    network: Network,
) -> LearningResult<Model> {
    let learner = learner(config, network, training.interrupter());
    training.launch(learner)
}

fn the_checkpointer_resumes_exactly(target: &Target) {
    let [whole, parts] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let run = |training| {
        let model =
            launch(training, &config(Precision::Fp16), Network::new(16, &target.device)).model;
        (model.updates(), model.loss_scale(), model.into_inner().unwrap().weights())
    };
    let expected = run(training(whole.path(), 2));
    let halfway = run(training(parts.path(), 1).with_default_checkpointers());
    assert!((1..8).contains(&halfway.0) && halfway.1 < 262_144.0, "{} updates of 8", halfway.0);
    assert!(run(training(parts.path(), 2).with_default_checkpointers().checkpoint(1)) == expected);

    let plain =
        Network::new(16, &Device::flex()).load_file(parts.path().join("checkpoint/model-1.bpk"));
    assert!(plain.weights() == halfway.2, "the model file is the plain model's");
}

#[test]
fn the_learner_steps_as_a_loop_of_ones_own_does() {
    let (folder, config) =
        (tempfile::tempdir().unwrap(), config(Precision::Fp16).with_clip_norm(Some(0.1)));
    let (network, mut optimizer) = config.init(Network::new(16, &Device::flex())).unwrap();
    let (expected, _) = train(network, &mut optimizer, 0..8);

    let training = training(folder.path(), 1).gradient_checkpointing();
    let network = Network::new(16, &Device::flex().autodiff().gradient_checkpointing());
    let learner = config.learner(network, 0.01, training.interrupter()).unwrap();
    assert!(training.launch(learner).model.into_inner().unwrap().weights() == expected.weights());
}

#[test]
fn the_learner_keeps_the_monitors_warnings_and_its_last_reading() {
    let folder = tempfile::tempdir().unwrap();
    let config = config(Precision::Fp16)
        .with_loss_scale(Some(LossScalerConfig::fixed(1e-7)))
        .with_monitor(Some(MonitorConfig::new().with_interval(3)));
    let model =
        launch(training(folder.path(), 1), &config, Network::new(16, &Device::flex())).model;
    assert_eq!(model.reading().unwrap().update, 6);
    let symptoms: Vec<_> = model.warnings().iter().map(|warning| warning.symptom).collect();
    assert_eq!(symptoms, [Symptom::Underflow]);
}

#[test]
fn the_learners_accumulation_and_its_several_devices_step_once_for_two_batches() {
    let devices =
        ExecutionStrategy::MultiDevice(vec![Device::flex(); 2], MultiDeviceOptim::OptimMainDevice);
    let sharded =
        ExecutionStrategy::MultiDevice(vec![Device::flex(); 2], MultiDeviceOptim::OptimSharded);
    let folder = tempfile::tempdir().unwrap();
    for training in [
        training(folder.path(), 1).grads_accumulation(2),
        training(folder.path(), 1).with_training_strategy(TrainingStrategy::Default(devices)),
        training(folder.path(), 1).with_training_strategy(TrainingStrategy::Default(sharded)),
    ] {
        let network = Network::new(16, &Device::flex());
        let model = launch(training, &config(Precision::Bf16), network.clone()).model;
        assert_eq!(model.updates(), 4);
        let x = || random([32, 8], 0, DType::F32, &Device::flex().autodiff());
        let loss = |network: Network| values(&network.loss(x()))[0];
        assert!(loss(model.into_inner().unwrap().train()) < loss(network));
    }
}

/// Steps as the `Learner`'s loop does, and returns the rate that it shows.
fn step(learner: &mut Learner<Model>, input: f32) -> f64 {
    let x = random([32, 8], 0, DType::F32, &Device::flex().autodiff()) * input;
    let grads = learner.train_step(x).grads;
    learner.lr_step();
    learner.optimizer_step(grads);
    learner.lr_current().base()
}

#[test]
fn the_schedule_waits_on_a_skipped_step() {
    let run = |inputs: &[f32]| {
        let mut learner = learner(
            &config(Precision::Bf16),
            Network::new(16, &Device::flex()),
            Interrupter::new(),
        );
        let rates: Vec<f64> = inputs.iter().map(|&input| step(&mut learner, input)).collect();
        (rates, learner.model().into_inner().unwrap().weights())
    };
    let (rates, weights) = run(&[1.0; 3]);
    assert!(rates[0] > rates[1] && rates[1] > rates[2]);
    assert!(
        run(&[1.0, f32::NAN, f32::NAN, 1.0, 1.0])
            == ([0, 1, 1, 1, 2].map(|i| rates[i]).into(), weights)
    );
}

#[test]
fn a_run_that_stays_non_finite_stops_and_keeps_its_weights() {
    let (config, interrupter) =
        (config(Precision::Fp32).with_max_skips(Some(2)), Interrupter::new());
    let network = Network::new(16, &Device::flex());
    let mut learner = learner(&config, network.clone(), interrupter.clone());
    for stopped in [false, false, true] {
        step(&mut learner, f32::NAN);
        assert_eq!(interrupter.should_stop(), stopped);
    }
    let failed = learner.model().into_inner().unwrap_err();
    assert_eq!(failed.error, Error::Diverged { parameter: "input.weight".into(), skips: 3 });
    assert!(failed.module.weights() == network.weights());
}

#[test]
fn loading_a_copy_of_the_model_does_not_disturb_training() {
    let mut learner =
        learner(&config(Precision::Fp32), Network::new(16, &Device::flex()), Interrupter::new());
    drop(learner.model().load_record(learner.model().into_record()));
    step(&mut learner, 1.0);
    assert_eq!(learner.model().updates(), 1);
}

#[test]
fn gradients_are_widened_for_the_learners_sums_when_asked() {
    for (fp32, dtype) in [(false, DType::BF16), (true, DType::F32)] {
        let network = Network::new(16, &Device::flex());
        let (id, config) =
            (network.input.weight.id, config(Precision::Bf16).with_fp32_gradients(fp32));
        let x = random([32, 8], 0, DType::F32, &network.devices()[0]);
        let grads = learner(&config, network, Interrupter::new()).train_step(x).grads;
        assert_eq!(grads.get::<2>(id).unwrap().dtype(), dtype);
    }
}

#[test]
#[should_panic = "the interrupter of its own"]
fn a_failed_run_with_the_wrong_interrupter_saves_no_state() {
    let (folder, config) =
        (tempfile::tempdir().unwrap(), config(Precision::Fp16).with_max_skips(Some(0)));
    let learner = learner(&config, Network::new(16, &Device::flex()), Interrupter::new());
    training(folder.path(), 1).with_default_checkpointers().launch(learner);
}

#[test]
fn a_clone_of_the_learner_that_has_fallen_behind_is_refused() {
    let mut first =
        learner(&config(Precision::Fp32), Network::new(16, &Device::flex()), Interrupter::new());
    let mut second = first.clone();
    step(&mut first, 1.0);
    step(&mut second, 1.0);
    assert!(second.model().into_inner().unwrap_err().to_string().starts_with("another clone"));
}

#[test]
fn a_checkpoint_that_does_not_fit_stops_the_run_at_its_first_step() {
    let folder = tempfile::tempdir().unwrap();
    let checkpointed = |epochs| training(folder.path(), epochs).with_default_checkpointers();
    let base = || config(Precision::Fp16);
    let network = |width| Network::new(width, &Device::flex());
    let saved = launch(checkpointed(1), &base(), network(16)).model.into_inner().unwrap().weights();
    let refusal = |config: LowbitConfig, width| {
        let result = launch(checkpointed(2).checkpoint(1), &config, network(width));
        let failed = result.model.into_inner().unwrap_err();
        assert_eq!(result.interrupted.unwrap().reason, Some(failed.to_string()));
        assert!(width != 16 || failed.module.weights() == saved, "no weight has moved");
        assert!(!folder.path().join("checkpoint/optim-2.bpk").exists());
        failed.to_string()
    };
    assert!(
        refusal(base().with_block_size(32), 16)
            .ends_with("block size 64, and this optimizer has 32")
    );
    assert!(refusal(base().with_state(StateFormat::LogSpan4), 16).ends_with("has log_span4"));
    assert!(refusal(config(Precision::Fp32), 16).ends_with("type F16, and this optimizer has F32"));
    assert!(refusal(base(), 17).starts_with("the checkpoint does not fit the model"));

    let (file, mut burns) =
        (folder.path().join("checkpoint/optim-1.bpk"), burn::optim::AdamConfig::new().init());
    burns.save(&file).unwrap();
    assert!(refusal(base(), 16).contains("weights were loaded without it"));
    let other = network(16);
    let loss = other.loss(random([32, 8], 0, DType::F32, &other.devices()[0]));
    burns.step(0.1, other.clone(), GradientsParams::from_grads(loss.backward(), &other));
    burns.save(&file).unwrap();
    assert!(refusal(base(), 16).ends_with("the record is another optimizer's"));
}

/// Eight seeds, of which the fourth cannot be read.
struct Damaged;

impl Dataset<u64> for Damaged {
    fn get(&self, index: usize) -> Result<u64, DatasetError> {
        let fault = || DatasetError::new(std::io::Error::other("a bad sector"));
        if index == 3 { Err(fault()) } else { Ok(index as u64) }
    }

    fn len(&self) -> usize {
        8
    }
}

#[test]
fn burns_own_errors_come_out_with_the_model() {
    let [data, disk] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let loader = || DataLoaderBuilder::new(Seeds).batch_size(1).build(Damaged);
    let unreadable =
        || SupervisedTraining::new(data.path(), loader(), loader()).with_application_logger(None);
    // A folder stands where the last checkpoint is to go.
    std::fs::create_dir_all(disk.path().join("checkpoint/model-1.bpk/taken")).unwrap();
    let unwritable = || training(disk.path(), 1).with_default_checkpointers();

    for is_on_a_terminal in [false, true] {
        for (training, cause, updates) in
            [(unreadable(), "a bad sector", 3), (unwritable(), "Checkpoint error", 8)]
        {
            let (interrupter, network) =
                (training.interrupter(), Network::new(16, &Device::flex()));
            let model = launch(training, &config(Precision::Fp32), network).model;
            if is_on_a_terminal {
                // As Burn's renderer does there.
                interrupter.reset();
            }
            assert_eq!(model.updates(), updates);
            let error = model.into_inner().unwrap_err().error;
            assert!(matches!(&error, Error::Learner(text) if text.contains(cause)), "{error}");
        }
    }
}

#[test]
fn a_stop_that_was_asked_for_is_no_error() {
    let folder = tempfile::tempdir().unwrap();
    let training = training(folder.path(), 1);
    training.interrupter().stop(Some("enough"));
    let model = launch(training, &config(Precision::Fp32), Network::new(16, &Device::flex())).model;
    assert!(model.updates() < 8 && model.into_inner().is_ok());
}
