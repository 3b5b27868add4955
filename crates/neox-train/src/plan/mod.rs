//! How much memory a run will take, worked out from its description alone.

mod advice;
mod blame;
mod blocks;
mod dry_run;
mod state;
mod step;

use burn::tensor::{DType, Device, Tensor};
use neox_config::{LossScale, OptimizerState, Precision, Rule, Run, WeightFormat};

use crate::profile::Phase;
use crate::{DeviceChoice, Error, MemoryUse, PhasePeaks, optimizer};
pub use advice::Advice;
pub(crate) use advice::Advisor;
use blocks::{Blocks, MIB};
pub use dry_run::DryRun;
use state::State;
pub(crate) use state::{adapter_parameters, position_tables};
use step::Step;

/// The program's code and stacks, and the allocator's pages of small blocks. LLVM adds to it.
const PROGRAM: f64 =
    if cfg!(any(feature = "cuda", feature = "cube-cpu", feature = "rocm")) { 56.0 } else { 32.0 }
        * MIB;
/// MPI's libraries, and its memory shared with the neighbours.
const MPI: f64 = 10.0 * MIB;
/// What a trained tokenizer keeps for each entry: its text, its merge, and both as JSON.
const TOKENIZER_ENTRY: f64 = 512.0;
/// A thread's packed panels and sums for matrix products.
const PANELS: f64 = 1.0 * MIB;
/// A thread's three FP32 tiles of attention, for each key.
const TILES_PER_KEY: f64 = 3.0 * 96.0 * 4.0;

/// The memory that each rank of a run will take at its peak.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// Its [`precision_label`].
    pub label: String,
    /// How many the model has.
    pub parameters: u64,
    /// The peak, by category.
    pub memory: MemoryUse,
    /// What is in use, by phase.
    pub phases: PhasePeaks,
    /// The key behind the largest share.
    pub(crate) heaviest_key: &'static str,
    /// The bytes of the largest tensor.
    largest: usize,
}

impl Plan {
    /// The plan of `run` with `vocab` rows in its token table. It allocates no tensor and opens no
    /// device, which need not be here or built in. `Auto` is the first device that is built in.
    pub fn new(run: &Run, vocab: usize, device: DeviceChoice) -> Result<Self, Error> {
        Ok(Self::with_state(run, &State::new(run, vocab)?, vocab, device))
    }

    /// The plans of the same run in FP32, in FP16 with master weights and 32-bit state, and in FP16
    /// with 8-bit state, less the one that it is itself. They train all weights, and have no INT8.
    pub fn alternatives(run: &Run, vocab: usize, device: DeviceChoice) -> Result<Vec<Self>, Error> {
        let fp16 = Precision::Fp16(LossScale::Static(1.0));
        let formats = [
            (Precision::Fp32, OptimizerState::Bits32, WeightFormat::Master),
            (fp16, OptimizerState::Bits32, WeightFormat::Master),
            (fp16, OptimizerState::Bits8, WeightFormat::Corrected),
        ];
        let others = formats.map(|(precision, state, weights)| {
            let mut other = Run { precision, int8: None, frozen: None, ..run.clone() };
            (other.optimizer.state, other.optimizer.weights) = (state, weights);
            other.optimizer.groups.clear();
            other.optimizer.fp32_gradients &= matches!(run.precision, Precision::Fp16(_));
            other
        });
        let mut plans = Vec::new();
        for other in others {
            let mut plan = Self::new(&other, vocab, device)?;
            if plan.label == precision_label(run) {
                if other.optimizer.weights == run.optimizer.weights {
                    continue;
                }
                plan.label += &format!(", {}", optimizer::config(&other).weights);
            }
            plans.push(plan);
        }
        Ok(plans)
    }

    /// The most that tensors hold in any phase.
    pub(crate) fn in_use(&self) -> u64 {
        self.phases.iter().map(|(_, bytes)| bytes).max().unwrap_or(0)
    }

    fn with_state(run: &Run, state: &State, vocab: usize, device: DeviceChoice) -> Self {
        let device = built_in(device);
        let step = Step::new(run, state, vocab, device);
        let positions = Blocks::one(position_tables(&run.model));
        let at_rest = (state.at_rest() + positions).lasting();
        let (mut phases, mut in_step, mut peak) =
            (PhasePeaks::default(), Blocks::NONE, Blocks::NONE);
        for (phase, passing) in step.phases() {
            let mut held = at_rest + passing;
            if phase == Phase::Loading {
                // The whole model is drawn, or read, in FP32 before it is converted.
                held = held.or(state.widened + positions);
            } else {
                in_step = in_step.or(passing);
            }
            phases.raise(phase, held.used as u64);
            peak = peak.or(held);
        }
        peak = peak.or(at_rest + step.gathering());
        let total = match device {
            DeviceChoice::Cpu => peak.on_heap() + beside_tensors(run, vocab),
            DeviceChoice::CubeCpu => peak.in_pool() + beside_tensors(run, vocab),
            _ => peak.in_pool(),
        };
        let memory = MemoryUse {
            weights: state.weights.used as u64,
            master: state.master.used as u64,
            gradients: step.sums().used as u64,
            optimizer: state.moments.used as u64,
            activations: (in_step.used - step.sums().used) as u64,
            other: 0,
        };
        let of_parameters = (state.at_rest() + step.sums()).used;
        Self {
            label: precision_label(run),
            parameters: state.parameters,
            memory: memory.filled_to(total as u64),
            phases,
            largest: peak.largest as usize,
            heaviest_key: blame::heaviest_key(
                run,
                of_parameters,
                memory.activations as f64,
                positions.used,
            ),
        }
    }
}

/// Has a GPU's pool make its pages as large as the run will need, before anything is in them.
///
/// They follow the largest tensor so far. Each time that grows, the older pages stay reserved for
/// the weights in them, and their gaps are never filled.
pub(crate) fn size_pages(run: &Run, vocab: usize, device: &Device) -> Result<(), Error> {
    if lowbit_kernels::is_gpu(device) {
        // The largest tensor is the same on every kind of GPU, but for attention's small tiles.
        let len = Plan::new(run, vocab, DeviceChoice::Cuda(0))?.largest.div_ceil(size_of::<f32>());
        let _block = Tensor::<1>::empty([len], (device, DType::F32));
        device.sync().map_err(|error| burn_lowbit::Error::Device(error.to_string()))?;
    }
    Ok(())
}

/// What `Auto` comes to on a machine that has all that this build can use.
fn built_in(device: DeviceChoice) -> DeviceChoice {
    match device {
        DeviceChoice::Auto => DeviceChoice::built_in_gpus().next().unwrap_or(DeviceChoice::Cpu),
        named => named,
    }
}

/// The host's memory for all that is no tensor.
fn beside_tensors(run: &Run, vocab: usize) -> f64 {
    let thread = PANELS + TILES_PER_KEY * run.batch.seq_length as f64;
    PROGRAM
        + if run.parallel.ranks() > 1 { MPI } else { 0.0 }
        + TOKENIZER_ENTRY * vocab as f64
        + thread * rayon::current_num_threads() as f64
        + run.data.order_bytes as f64
}

/// A run's formats in a few words, such as `FP16, 8-bit Adam`; `FP32` if nothing is narrower.
pub fn precision_label(run: &Run) -> String {
    let int8 = match (&run.int8, &run.frozen) {
        (Some(_), _) => ", INT8",
        (_, Some(_)) => ", LoRA on INT8",
        _ => "",
    };
    float_label(run) + int8
}

fn float_label(run: &Run) -> String {
    let settings = optimizer::config(run);
    let precision = match run.precision {
        Precision::Fp32 if settings.state.bits() == 32 => return "FP32".to_owned(),
        Precision::Fp32 => "FP32",
        Precision::Fp16(_) => "FP16",
        Precision::Bf16 => "BF16",
    };
    // GPT-NeoX's Adam is AdamW.
    let is_adam = matches!(run.optimizer.rule, Rule::AdamW { .. });
    let rule = if is_adam { "Adam" } else { settings.rule.name() };
    format!("{precision}, {}-bit {rule}", settings.state.bits())
}
