//! Each warning comes once, names the worst parameter, and goes when its remedy is applied.

use burn_lowbit::monitor::Remedy;
use burn_lowbit::*;

use super::{Vectors, normal, times, watched};

const LEN: usize = 4096;

/// A run whose second parameter has the trouble.
#[derive(Clone)]
struct Case {
    config: LowbitConfig,
    weight: f32,
    lr: f64,
    /// The sizes of the first parameter's gradients and of the second's, by element.
    sizes: (f32, fn(usize) -> f32),
}

impl Case {
    fn new(loss_scale: LossScalerConfig, sizes: (f32, fn(usize) -> f32)) -> Self {
        Self { config: watched(loss_scale), weight: 1.0, lr: 1e-3, sizes }
    }

    fn start(&self) -> Vectors {
        Vectors::new(&self.config, &[vec![1.0; 64], vec![self.weight; LEN]])
    }

    fn step(&self, vectors: &mut Vectors, lr: f64, seed: u64) -> Vec<Warning> {
        let sized = normal(LEN, seed).into_iter().enumerate().map(|(i, x)| x * self.sizes.1(i));
        vectors.step(lr, &[times(normal(64, seed), self.sizes.0), sized.collect()]).warnings
    }

    fn warnings(&self) -> Vec<Warning> {
        let mut vectors = self.start();
        let warnings = (0..30).flat_map(|seed| self.step(&mut vectors, self.lr, seed)).collect();
        assert!(vectors.optimizer.updates() > 15 || !Vec::is_empty(&warnings), "it trains");
        warnings
    }

    fn with(mut self, remedy: Remedy) -> Self {
        let config = &mut self.config;
        match remedy {
            Remedy::DynamicLossScale(power) => {
                config.loss_scale =
                    Some(LossScalerConfig::new().with_initial(2f64.powi(power as i32)));
            }
            Remedy::LossScaleWindow(steps) => config.loss_scale.as_mut().unwrap().window = steps,
            Remedy::Bf16 => config.precision = Precision::Bf16,
            Remedy::State(format) => config.state = format,
            Remedy::MasterWeights => config.weights = WeightFormat::Master,
            Remedy::HigherLearningRate => self.lr *= 1000.0,
            other => panic!("{other:?} has no test"),
        }
        self
    }

    /// Checks the one warning, and that following it leaves none.
    #[track_caller]
    fn remedy_for(self, symptom: Symptom) -> Remedy {
        let warnings = self.warnings();
        let [warning] = &warnings[..] else { panic!("{warnings:?}") };
        assert_eq!((warning.symptom, &*warning.parameter), (symptom, "1"), "{warning}");
        assert!(warning.to_string().contains("`1`"), "{warning}");
        assert_eq!(self.with(warning.remedy).warnings(), [], "after: {warning}");
        warning.remedy
    }
}

fn fixed(scale: f64) -> LossScalerConfig {
    LossScalerConfig::fixed(scale)
}

#[test]
fn underflow_calls_for_a_higher_scale_or_for_bf16_where_none_fits() {
    let remedy = |scale, sizes| Case::new(scale, sizes).remedy_for(Symptom::Underflow);
    assert_eq!(remedy(fixed(1.0), (1e-3, |_| 3e-8)), Remedy::DynamicLossScale(23));
    assert_eq!(remedy(fixed(1.0), (1e-6, |_| 1e-10)), Remedy::DynamicLossScale(26));
    let dynamic = LossScalerConfig::new().with_initial(4.0);
    assert_eq!(remedy(dynamic, (1e-3, |_| 1e-8)), Remedy::DynamicLossScale(23));
    assert_eq!(remedy(fixed(1.0), (1e3, |_| 3e-8)), Remedy::Bf16);
}

#[test]
fn a_scale_that_cannot_fall_warns_before_it_overflows_and_after() {
    let near = Case::new(fixed(8192.0), (0.1, |_| 1.0));
    assert_eq!(near.remedy_for(Symptom::NearOverflow), Remedy::DynamicLossScale(10));
    let over = Case::new(fixed(65_536.0), (0.01, |_| 1.0));
    assert_eq!(over.remedy_for(Symptom::Skipped), Remedy::DynamicLossScale(13));
    assert_eq!(
        Case::new(fixed(1.0), (1.0, |_| 1e4)).remedy_for(Symptom::NearOverflow),
        Remedy::Bf16
    );
}

#[test]
fn a_dynamic_scale_warns_of_skips_only_if_it_keeps_climbing_back() {
    let falling = LossScalerConfig::new().with_initial(2f64.powi(22));
    let case = Case::new(falling.with_window(2), (0.01, |_| 1.0));
    assert_eq!(case.remedy_for(Symptom::Skipped), Remedy::LossScaleWindow(1000));
}

#[test]
fn state_that_distorts_updates_calls_for_a_finer_format() {
    // As in a table of tokens, where a common one shares its block with rare ones.
    let mut case = Case::new(fixed(1024.0), (1.0, |i| if i % 256 == 0 { 1.0 } else { 1e-4 }));
    case.config.state = StateFormat::Dynamic8;
    let remedy = case.clone().remedy_for(Symptom::UpdateError);
    assert_eq!(remedy, Remedy::State(StateFormat::LogSpan8));

    case.config.monitor.as_mut().unwrap().max_update_error = 1e-3;
    assert_eq!(
        case.with(remedy).remedy_for(Symptom::UpdateError),
        Remedy::State(StateFormat::Float32)
    );
}

/// Plain descent, so that an update is the learning rate times the gradient.
fn small_updates(weight: f32) -> Case {
    let mut case = Case { weight, lr: 1e-5, ..Case::new(fixed(1024.0), (1.0, |_| 1e-5)) };
    case.config.rule = SgdConfig::new().with_momentum(0.0).into();
    case
}

#[test]
fn lost_updates_call_for_a_master_only_where_that_would_keep_them() {
    assert_eq!(small_updates(0.0).remedy_for(Symptom::LostUpdates), Remedy::MasterWeights);
    assert_eq!(small_updates(0.1).remedy_for(Symptom::LostUpdates), Remedy::HigherLearningRate);
}

#[test]
fn a_large_gain_that_fp32_could_not_move_either_is_measured_without_a_warning() {
    let weights = [vec![1000.0; 64], vec![0.1; LEN]];
    let mut vectors = Vectors::new(&watched(fixed(1.0)), &weights);
    for seed in 0..3 {
        let report = vectors.step(1e-5, &[normal(64, seed), normal(LEN, seed)]);
        assert_eq!(report.reading.unwrap().tensors[0].lost_updates, Some(1.0));
        assert_eq!(report.warnings, []);
    }
}

#[test]
fn a_warm_up_and_the_end_of_a_decay_may_lose_updates() {
    let case = small_updates(0.1);
    let mut vectors = case.start();
    for lr in [0.0, 1e-6, 1e-5, 1e-1, 1e-1, 1e-5, 1e-6] {
        assert_eq!(case.step(&mut vectors, lr, 0), [], "{lr}");
    }
}

#[test]
fn a_resumed_run_does_not_warn_again_unless_its_scale_was_changed() {
    let (case, file) =
        (Case::new(fixed(1.0), (1e-8, |_| 1e-8)), tempfile::NamedTempFile::new().unwrap());
    let mut vectors = case.start();
    assert_eq!(case.step(&mut vectors, 1e-3, 0)[0].others, 1);
    vectors.optimizer.save(&file).unwrap();
    for (scale, count) in [(1.0, 0), (2.0, 1)] {
        let Vectors { module, optimizer } = Case::new(fixed(scale), case.sizes).start();
        let mut resumed = Vectors { module, optimizer: optimizer.load(&file).unwrap() };
        assert_eq!(case.step(&mut resumed, 1e-3, 1).len(), count);
    }
}
