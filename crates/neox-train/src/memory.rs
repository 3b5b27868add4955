//! How much memory a run needs, and has held.

use burn::tensor::Device;
use indicatif::HumanBytes;
use neox_config::{Model, Positions, Precision, Run};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::DeviceChoice;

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

/// Follows the peak of a run's memory: what a GPU's allocator has reserved, in use or not, or
/// else resident memory.
#[derive(Debug)]
pub struct PeakMemory {
    /// The GPU whose pool counts; without one, resident memory does.
    gpu: Option<Device>,
    peak: u64,
}

impl PeakMemory {
    /// Follows what [`DeviceChoice::open`] returned.
    pub fn new(choice: DeviceChoice, device: &Device) -> Self {
        Self { gpu: (!choice.uses_host_memory()).then(|| device.clone()), peak: 0 }
    }

    /// Takes a reading, and returns the highest so far. A GPU's allocator keeps freed pages for
    /// reuse, so a reading after a step covers that step's activations.
    pub fn update(&mut self) -> u64 {
        let pool = self.gpu.as_ref().and_then(Device::memory_pool_usage);
        self.peak =
            self.peak.max(pool.map_or_else(peak_resident_bytes, |pool| pool.bytes_reserved));
        self.peak
    }
}

/// Refuses a run that cannot fit in the host's memory, before the system kills it. The error
/// comes with the key behind the largest share.
///
/// The need is a lower bound, so passing is no promise. A run on a GPU needs host memory only
/// for the tensor that is being initialised.
pub(crate) fn check_fits(
    run: &Run,
    vocab: usize,
    per_parameter: f64,
    on_host: bool,
) -> Result<(), (&'static str, String)> {
    let model = &run.model;
    let [layers, hidden, inner] =
        [model.layers, model.hidden, model.intermediate].map(|n| n as f64);
    let position_width = match model.positions {
        Positions::None | Positions::Alibi => 0.0,
        Positions::Learned | Positions::Sinusoidal => hidden,
        Positions::Rotary { dims, .. } => dims as f64,
    };
    let mut shares = vec![(
        "max_position_embeddings",
        "positions",
        4.0 * position_width * model.max_positions as f64,
    )];
    if on_host {
        let without_positions = Model { positions: Positions::None, ..model.clone() };
        let parameters = neox_model::parameter_count(&without_positions, vocab) as f64;
        shares.push(("hidden_size", "the model and optimizer", parameters * per_parameter));

        let live_blocks = run.recompute_layers.map_or(layers, |count| layers.min(count as f64));
        let per_token = layers * hidden + live_blocks * (6.0 * hidden + 2.0 * inner);
        let element = if run.precision == Precision::Fp32 { 4.0 } else { 2.0 };
        let tokens = run.batch.micro as f64 * run.batch.seq_length as f64;
        shares.push((
            "train_micro_batch_size_per_gpu",
            "activations",
            tokens * per_token * element,
        ));
    } else {
        shares.push(("hidden_size", "one matrix", 4.0 * hidden * inner.max(vocab as f64)));
    }

    let mut system = System::new();
    system.refresh_memory();
    let memory = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    let available = memory + system.total_swap();
    let needed: f64 = shares.iter().map(|(.., bytes)| bytes).sum();
    // A system that reports nothing gives no ground for a refusal.
    if memory == 0 || needed <= available as f64 {
        return Ok(());
    }
    shares.sort_by(|a, b| b.2.total_cmp(&a.2));
    let (key, purpose, largest) = shares[0];
    let [needed, largest, available] = [needed as u64, largest as u64, available].map(HumanBytes);
    let problem = format!(
        "this run needs at least {needed}, {largest} of it for {purpose}, and this machine has {available}"
    );
    Err((key, problem))
}
