//! How much memory a run needs, and has held.

use burn::module::Module;
use burn::tensor::Device;
use indicatif::HumanBytes;
use neox_config::{OptimizerState, Precision, Run};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::Trainer;

/// The size of Adam's moments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateBytes {
    /// As they are stored.
    pub actual: u64,
    /// As they would be in 32 bits.
    pub at_32_bits: u64,
}

impl Trainer {
    /// Adds up the moments that the optimizer holds.
    pub fn state_bytes(&self) -> StateBytes {
        let tensors = self.optimizer.states().flat_map(|(_, state)| state.tensors());
        let moments = tensors.filter(|(name, _)| *name != "master");
        let actual =
            moments.map(|(_, tensor)| (tensor.num_elements() * tensor.dtype().size()) as u64).sum();
        StateBytes { actual, at_32_bits: 8 * self.model.num_params() as u64 }
    }
}

/// The most memory that this process has had resident. Only Linux keeps that figure; elsewhere
/// this is the present one.
pub fn peak_resident_bytes() -> u64 {
    let high_water_mark = || {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
        Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
    };
    let present = || {
        let (mut system, pid) = (System::new(), sysinfo::get_current_pid().ok()?);
        let memory = ProcessRefreshKind::nothing().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
        Some(system.process(pid)?.memory())
    };
    high_water_mark().or_else(present).unwrap_or(0)
}

/// Follows the peak of a run's memory from step to step.
pub(crate) struct PeakMemory {
    /// The GPU whose pool counts; without one, resident memory does.
    gpu: Option<Device>,
    peak: u64,
}

impl PeakMemory {
    pub fn new(gpu: Option<Device>) -> Self {
        Self { gpu, peak: 0 }
    }

    pub fn update(&mut self) -> u64 {
        let pool = self.gpu.as_ref().and_then(Device::memory_pool_usage);
        self.peak =
            self.peak.max(pool.map_or_else(peak_resident_bytes, |pool| pool.bytes_reserved));
        self.peak
    }
}

/// Refuses a run that cannot fit in the host's memory, before the system kills it.
///
/// The need is a lower bound, so passing is no promise. A run on a GPU needs host memory only
/// for the tensor that is being initialised.
pub(crate) fn check_fits(run: &Run, vocab: usize, on_host: bool) -> Result<(), String> {
    let model = &run.model;
    let element = if run.precision == Precision::Fp32 { 4.0 } else { 2.0 };
    let moments = if run.optimizer.state == OptimizerState::Bits8 { 2.0 } else { 8.0 };
    // Weight, gradient and master come to 8 bytes in every precision.
    let state = neox_model::parameter_count(model, vocab) as f64 * (8.0 + moments);
    let per_block = 8.0 * model.hidden as f64 + 2.0 * model.intermediate as f64;
    let live_blocks = run.recompute_layers.unwrap_or(model.layers).min(model.layers);
    let per_token = model.layers as f64 * model.hidden as f64
        + live_blocks as f64 * (per_block - model.hidden as f64);
    let activations = run.batch.micro as f64 * run.batch.seq_length as f64 * per_token * element;
    let largest_table = 4.0 * model.hidden as f64 * vocab.max(model.max_positions) as f64;
    let needed = if on_host { (state + activations).max(largest_table) } else { largest_table };

    let mut system = System::new();
    system.refresh_memory();
    let memory = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    let available = memory + system.total_swap();
    // A system that reports nothing gives no ground for a refusal.
    if memory == 0 || needed <= available as f64 {
        return Ok(());
    }
    Err(format!(
        "this run needs at least {} ({} for the model and optimizer, {} for activations), and this machine has {}; \
         choose a smaller model or `train_micro_batch_size_per_gpu`, or set `checkpoint_activations` and `use_bnb_optimizer`",
        HumanBytes(needed as u64),
        HumanBytes(state as u64),
        HumanBytes(activations as u64),
        HumanBytes(available),
    ))
}
