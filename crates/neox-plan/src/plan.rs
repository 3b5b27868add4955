//! A run's peak, from its phases and what its allocator adds to them.

use burn_lowbit::Error;
use indicatif::HumanBytes;
use neox_config::{
    LossScalerConfig, Place, Precision, Run, SecondMoment, StateFormat, Update, WeightFormat,
};
use neox_device::{DeviceChoice, HAS_LLVM};
use neox_metrics::{MemoryUse, Phase, PhasePeaks};
use neox_model::optimizer;

use crate::blame;
use crate::blocks::{Blocks, MIB};
use crate::state::{State, parks_weights};
use crate::step::Step;
use crate::traffic::Traffic;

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

/// The memory that each rank of a run will take at its peak. In a pipeline, it is the fullest rank's.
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
    /// The bytes that wait in the memory of the device's host.
    pub on_host: u64,
    /// Those that wait in files.
    pub in_files: u64,
    /// What it moves in a step.
    pub traffic: Traffic,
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

    /// What a rank keeps away from its device, in words.
    pub fn offloaded(&self) -> Option<String> {
        let places = [(self.on_host, "on the host"), (self.in_files, "in a file")];
        let sizes = places.iter().filter(|(bytes, _)| *bytes > 0);
        let words = sizes.map(|&(bytes, place)| format!("{} {place}", HumanBytes(bytes)));
        words.reduce(|first, second| format!("{first} and {second}"))
    }

    pub(crate) fn with_state(run: &Run, state: &State, vocab: usize, device: DeviceChoice) -> Self {
        let of_rank = |(later, stages)| {
            let (state, own) = state.of_rank(stages);
            Self::of_rank(Step { run, state: &state, vocab, device: device.built_in(), own, later })
        };
        let plans = run.pipeline_stages(vocab).into_iter().rev().enumerate().map(of_rank);
        let plans: Vec<_> = plans.collect();
        let most =
            |of: fn(&Self) -> u64| plans.iter().max_by_key(|it| of(it)).expect("it has a rank");
        Self {
            largest: most(|it| it.largest as u64).largest,
            on_host: most(|it| it.on_host).on_host,
            in_files: most(|it| it.in_files).in_files,
            traffic: most(|it| it.traffic.total()).traffic,
            ..most(|it| it.memory.total()).clone()
        }
    }

    fn of_rank(step: Step) -> Self {
        let Step { run, state, vocab, device, .. } = step;
        let positions = Blocks::one(run.model.position_table_bytes(run.batch.seq_length));
        let (parked, master, moments) = (
            state.total(|it| it.parked),
            state.total(|it| it.master),
            state.total(|it| it.moments),
        );
        let offloaded = [(&run.offload.weights, parked), (&run.offload.state, master + moments)];
        let away = |is_there: fn(&Place) -> bool| -> Blocks {
            offloaded
                .iter()
                .map(|&(place, it)| it.when(is_there(place) && !step.is_here(place)))
                .sum()
        };
        let on_host = away(|it| *it == Place::Host) + step.sums().when(!step.sums_here());
        let in_files = away(|it| matches!(it, Place::File(_)));
        let [master, moments] =
            [master, moments].map(|it| it.when(step.is_here(&run.offload.state)));
        let (in_module, parked) =
            (state.total(|it| it.weights), parked.when(step.is_here(&run.offload.weights)));
        let (weights, sums) = (in_module + parked, step.sums().when(step.sums_here()));
        // Replicas that divide the state gather every weight of the module anew in each step.
        let in_module = if step.divides_state() { in_module } else { in_module.lasting() };
        let at_rest = in_module + (parked + master + moments + positions).lasting();
        let (mut phases, mut in_step, mut loading) =
            (PhasePeaks::default(), Blocks::NONE, Blocks::NONE);
        for (phase, passing) in step.phases() {
            let mut held = at_rest + passing;
            if phase == Phase::Loading {
                // The whole model is drawn, or read, in floats before it gets its state.
                let is_wide = optimizer::loading_type(run) != optimizer::precision(run).dtype();
                let floats = match parks_weights(run) {
                    true => {
                        state.total(|it| it.shards[usize::from(is_wide)]).when(parked.used > 0.0)
                            + passing
                    }
                    false => state.total(|it| it.whole[usize::from(is_wide)]),
                };
                held = held.or(floats + positions);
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
            weights: weights.used as u64,
            master: master.used as u64,
            gradients: sums.used as u64,
            optimizer: moments.used as u64,
            activations: (in_step.used - sums.used) as u64,
            other: 0,
        };
        let of_parameters = (weights + master + moments + sums).used;
        Self {
            label: run.label(),
            parameters: run.model.parameter_count(vocab) as u64,
            memory: memory.filled_to(total as u64),
            phases,
            largest: peak.largest as usize,
            on_host: on_host.used as u64,
            in_files: in_files.used as u64,
            traffic: Traffic::of(&step),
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
