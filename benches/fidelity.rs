//! Feeds one real stream of gradients to Adam in each state format, and compares the updates with
//! those of 32-bit state. docs/benchmarks.md describes the method.

use burn::module::Param;
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_lowbit::optim::GradientSums;
use burn_lowbit::parameters::{ParameterVisitor, visit_parameters};
use burn_lowbit::{AdamWConfig, StateFormat, WeightFormat};
use lowbit_kernels::{Gate, Layout, ParameterState, RandomKey, Step};
use neox_train::Trainer;
use neox8_benches::{Result, SMALL, VOCAB, run, wikitext, windows};

#[global_allocator]
static ALLOCATOR: neox_alloc::Allocator = neox_alloc::Allocator;

/// Errors are taken over the steps from the first of these up to the second. From there to the
/// third, some weights get no gradient.
const STAGES: [u64; 3] = [1000, 1200, 1500];
/// Every this-many-th weight falls silent, so each block has busy ones beside it.
const SILENT_EVERY: usize = 7;

/// The first is the reference, and the second the peer.
const FORMATS: [(&str, StateFormat, usize); 5] = [
    ("32-bit", StateFormat::Float32, 256),
    ("bitsandbytes' 8-bit", StateFormat::Dynamic8, 256),
    ("Log-span 8-bit", StateFormat::LogSpan8, 256),
    ("The same, blocks of 64", StateFormat::LogSpan8, 64),
    ("Log-span 4-bit", StateFormat::LogSpan4, 256),
];
/// Each kind of matrix, and what its paths contain.
const KINDS: [(&str, &str); 4] = [
    ("Embedding", "embed_in"),
    ("Attention", ".attention."),
    ("MLP", ".mlp."),
    ("Head", "embed_out"),
];

/// The gradients of the matrices of each kind, joined.
struct Gather<'a> {
    sums: &'a GradientSums,
    kinds: [Vec<f32>; KINDS.len()],
}

impl ParameterVisitor for Gather<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        if let (2, Some(kind)) = (D, KINDS.iter().position(|(_, text)| path.contains(text))) {
            let grad = self.sums.unscaled(param).expect("every matrix has a gradient");
            self.kinds[kind].extend(values(grad));
        }
    }
}

fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().expect("the tensor is on the host")
}

/// One format's Adam, on one kind of matrix.
#[derive(Default)]
struct Follower {
    state: Option<ParameterState>,
    squared_error: f64,
    squared_reference: f64,
    /// How far each silent weight has moved.
    drift: Vec<f32>,
}

impl Follower {
    /// The update at a learning rate of 1, as the change of a weight that was zero.
    fn update(&mut self, format: usize, grad: Tensor<1>, step: &Step) -> Vec<f32> {
        let ((_, state, block_size), [len]) = (FORMATS[format], grad.dims());
        let (weight, moments) = (grad.zeros_like(), step.rule.moments());
        let layout = Layout {
            len,
            dtype: DType::F32,
            moments,
            state,
            block_size,
            weights: WeightFormat::Master,
            factored: false,
            columns: 0,
        };
        let state = self.state.take().unwrap_or_else(|| ParameterState::new(layout, &weight));
        let (weight, state) = Gate::default().step(weight, grad, state, step);
        self.state = Some(state);
        if step.count > STAGES[0] { values(weight) } else { Vec::new() }
    }

    fn note(&mut self, count: u64, update: &[f32], reference: &[f32]) {
        if count > STAGES[1] {
            self.drift.resize(update.len().div_ceil(SILENT_EVERY), 0.0);
            self.drift
                .iter_mut()
                .zip(update.iter().step_by(SILENT_EVERY))
                .for_each(|(d, u)| *d += u);
            return;
        }
        for (update, reference) in update.iter().zip(reference) {
            self.squared_error += f64::from(update - reference).powi(2);
            self.squared_reference += f64::from(*reference).powi(2);
        }
    }

    fn error(&self) -> f64 {
        (self.squared_error / self.squared_reference).sqrt()
    }

    /// The total and the longest distance moved by the silent weights.
    fn distances(&self) -> [f64; 2] {
        let distances = || self.drift.iter().map(|&drift| f64::from(drift.abs()));
        [distances().sum(), distances().max_by(f64::total_cmp).unwrap_or(f64::NAN)]
    }

    /// The most by which any one silent weight went further than 1.1 times as far as in `reference`.
    fn overshoot(&self, reference: &Self) -> f64 {
        let excess = |(ours, theirs): (&f32, &f32)| f64::from(ours.abs() - 1.1 * theirs.abs());
        let excesses = self.drift.iter().zip(&reference.drift).map(excess);
        excesses
            .fold(0.0, |most, excess| if excess <= most || most.is_nan() { most } else { excess })
    }
}

type Followers = [[Follower; KINDS.len()]; FORMATS.len()];

fn main() -> Result {
    let steps = format!("train_iters={}", STAGES[2]);
    let run = run(SMALL, &["hidden_size=64", &steps])?;
    let (tokens, device) = (wikitext("test")?, Device::flex());
    let mut trainer = Trainer::new(&run, VOCAB, &device)?;
    let mut studies = [0.95, 0.999].map(|beta_2| (beta_2, Followers::default()));

    for count in 1..=STAGES[2] {
        let sums = trainer.gradients(count, &[windows(&tokens, &run, count, &device)], drop);
        let mut gather = Gather { sums: &sums, kinds: Default::default() };
        visit_parameters(&trainer.model, &mut gather);
        for (kind, mut grad) in gather.kinds.into_iter().enumerate() {
            if count > STAGES[1] {
                grad.iter_mut().step_by(SILENT_EVERY).for_each(|grad| *grad = 0.0);
            }
            let shape = [grad.len()];
            let grad = Tensor::from_data(TensorData::new(grad, shape), &device);
            for (beta_2, followers) in &mut studies {
                let step = Step {
                    fused_rows: None,
                    rule: AdamWConfig::new().with_beta_2(*beta_2).with_weight_decay(0.0).into(),
                    lr: 1.0,
                    gradient_factor: 1.0,
                    count,
                    key: RandomKey::new(kind as u64),
                };
                let mut reference: Option<Vec<f32>> = None;
                for (format, followers) in followers.iter_mut().enumerate() {
                    let update = followers[kind].update(format, grad.clone(), &step);
                    followers[kind].note(count, &update, reference.as_ref().unwrap_or(&update));
                    reference.get_or_insert(update);
                }
            }
        }
        let report;
        (trainer, report) = trainer.update(run.schedule.rate(count - 1), sums)?;
        if count % 100 == 0 {
            eprintln!("step {count}: loss {:.3}", report.loss);
        }
    }
    for (beta_2, followers) in &studies {
        print_table(*beta_2, followers);
    }
    Ok(())
}

fn print_table(beta_2: f64, followers: &Followers) {
    let kinds = KINDS.map(|(name, _)| name).join(" | ");
    println!(
        "\n| beta2 {beta_2} | Bytes | {kinds} | Worst ratio to bitsandbytes | Drift | Longest drift | Overshoot |"
    );
    println!("{}|", "|---".repeat(KINDS.len() + 6));
    let [reference, peer, ..] = followers;
    for ((name, ..), row) in FORMATS.iter().zip(followers).skip(1) {
        let worst = |ratio: &dyn Fn(usize) -> f64| {
            // By magnitude, so that a NaN of either sign is the worst.
            (0..KINDS.len())
                .map(|kind| ratio(kind).abs())
                .max_by(f64::total_cmp)
                .unwrap_or(f64::NAN)
        };
        let layout = row[0].state.as_ref().expect("it has stepped").layout();
        let bytes = layout.moment_bytes() as f64 / layout.len as f64;
        let errors = row.each_ref().map(|follower| format!("{:.4}", follower.error())).join(" | ");
        let overshoot = worst(&|kind| row[kind].overshoot(&reference[kind]));
        let against_peer = worst(&|kind| row[kind].error() / peer[kind].error());
        let [total, longest] = [0, 1]
            .map(|i| worst(&|kind| row[kind].distances()[i] / reference[kind].distances()[i]));
        println!(
            "| {name} | {bytes:.3} | {errors} | {against_peer:.2} | {total:.2} | {longest:.2} | {overshoot:.2} |"
        );
    }
}
