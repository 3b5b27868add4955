//! A run's peak, from its phases and what its allocator adds to them.

use burn_lowbit::Error;
use neox_config::{
    LossScalerConfig, Precision, Run, SecondMoment, StateFormat, Update, WeightFormat,
};
use neox_device::{DeviceChoice, HAS_LLVM};
use neox_metrics::{MemoryUse, Phase, PhasePeaks};
use neox_model::optimizer;

use crate::blame;
use crate::blocks::{Blocks, MIB};
use crate::state::State;
use crate::step::Step;

/// The program's code and stacks, and the allocator's pages of small blocks.
const PROGRAM: f64 = if HAS_LLVM { 56.0 } else { 32.0 } * MIB;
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
    /// The run's [label](Run::label).
    pub label: String,
    /// How many the model has.
    pub parameters: u64,
    /// The peak, by category.
    pub memory: MemoryUse,
    /// What is in use, by phase.
    pub phases: PhasePeaks,
    /// The key behind the largest share.
    pub heaviest_key: &'static str,
    /// The bytes of the largest tensor.
    pub largest: usize,
}

impl Plan {
    /// The plan of `run` with `vocab` rows in its token table. It allocates no tensor and opens no
    /// device, which need not be here or built in. `Auto` is the first device that is built in.
    pub fn new(run: &Run, vocab: usize, device: DeviceChoice) -> Result<Self, Error> {
        Ok(Self::with_state(run, &State::new(run, vocab)?, vocab, device))
    }

    /// The plans of the same run in FP32, in FP16 with master weights and 32-bit state, and in FP16
    /// with 8-bit state, less the one that it is itself. They train all weights, and have no INT8.
    pub fn alternatives(run: &Run, vocab: usize, device: DeviceChoice) -> Vec<Self> {
        let fp16 = Precision::Fp16(LossScalerConfig::new());
        let formats = [
            (Precision::Fp32, StateFormat::Float32, WeightFormat::Master),
            (fp16, StateFormat::Float32, WeightFormat::Master),
            (fp16, StateFormat::LogSpan8, WeightFormat::Corrected),
        ];
        let mut plans = Vec::new();
        for (precision, state, weights) in formats {
            let mut other = Run { precision, int8: None, frozen: None, ..run.clone() };
            (other.optimizer.state, other.optimizer.weights) = (state, weights);
            other.optimizer.second_moment = SecondMoment::Full;
            other.optimizer.update = Update::AfterBackward;
            other.optimizer.groups.clear();
            other.optimizer.fp32_gradients &= matches!(run.precision, Precision::Fp16(_));
            let mut plan = Self::new(&other, vocab, device).expect("these formats suit every rule");
            if plan.label == run.label() {
                if weights == run.optimizer.weights {
                    continue;
                }
                plan.label += &format!(", {weights}");
            }
            plans.push(plan);
        }
        plans
    }

    pub(crate) fn with_state(run: &Run, state: &State, vocab: usize, device: DeviceChoice) -> Self {
        let device = device.built_in();
        let step = Step { run, state, vocab, device };
        let positions = Blocks::one(run.model.position_table_bytes(run.batch.seq_length));
        // Replicas that divide the state gather every weight anew in each step.
        let weights = if step.divides_state() { state.weights } else { state.weights.lasting() };
        let at_rest = weights + (state.master + state.moments + positions).lasting();
        let (mut phases, mut in_step, mut loading) =
            (PhasePeaks::default(), Blocks::NONE, Blocks::NONE);
        for (phase, passing) in step.phases() {
            let mut held = at_rest + passing;
            if phase == Phase::Loading {
                // The whole model is drawn, or read, in floats before it gets its state.
                let is_wide = optimizer::loading_type(run) != optimizer::precision(run).dtype();
                held = held.or(state.total(|it| it.whole[usize::from(is_wide)]) + positions);
                loading = held;
            } else {
                in_step = in_step.or(passing);
            }
            phases.raise(phase, held.used as u64);
        }
        let running = at_rest + in_step.or(step.gathering());
        let peak = running.or(loading);
        let total = match device {
            // Loading gives its gaps back as they come.
            DeviceChoice::Cpu => running.on_heap().max(loading.used) + beside_tensors(run, vocab),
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
        let of_parameters = (state.weights + state.master + state.moments + step.sums()).used;
        Self {
            label: run.label(),
            parameters: run.model.parameter_count(vocab) as u64,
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

/// The host's memory for all that is no tensor.
fn beside_tensors(run: &Run, vocab: usize) -> f64 {
    let thread = PANELS + TILES_PER_KEY * run.batch.seq_length as f64;
    PROGRAM
        + if run.parallel.ranks() > 1 { MPI } else { 0.0 }
        + TOKENIZER_ENTRY * vocab as f64
        + thread * rayon::current_num_threads() as f64
        + run.data.order_bytes as f64
}
