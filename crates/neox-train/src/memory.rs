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

/// A need for host memory: the key behind it, what it is for, and its bytes.
type Share = (&'static str, &'static str, f64);

/// Refuses a run that cannot fit in the host's memory, before the system kills it. The error
/// comes with the key behind the largest share.
///
/// The need is a lower bound, so passing is no promise.
pub(crate) fn check_fits(
    run: &Run,
    vocab: usize,
    per_parameter: f64,
    on_host: bool,
) -> Result<(), (&'static str, String)> {
    let mut shares = model_shares(&run.model, vocab, per_parameter, on_host);
    if on_host {
        let element = if run.precision == Precision::Fp32 { 4.0 } else { 2.0 };
        let tokens = run.batch.micro as f64 * run.batch.seq_length as f64;
        let bytes = tokens * kept_per_token(&run.model, run.recompute_layers) * element;
        shares.push(("train_micro_batch_size_per_gpu", "activations", bytes));
    }
    check(shares)
}

/// The same for a model that is only loaded, in elements of `size` bytes.
pub(crate) fn check_model_fits(
    model: &Model,
    vocab: usize,
    size: usize,
    on_host: bool,
) -> Result<(), String> {
    check(model_shares(model, vocab, size as f64, on_host)).map_err(|(_, problem)| problem)
}

/// A model on a GPU needs host memory only for the tensor that is on its way there.
fn model_shares(model: &Model, vocab: usize, per_parameter: f64, on_host: bool) -> Vec<Share> {
    let hidden = model.hidden as f64;
    let position_width = match model.positions {
        Positions::None | Positions::Alibi => 0.0,
        Positions::Learned | Positions::Sinusoidal => hidden,
        Positions::Rotary { dims, .. } => dims as f64,
    };
    let positions = 4.0 * position_width * model.max_positions as f64;
    let weights = if on_host {
        let without_positions = Model { positions: Positions::None, ..model.clone() };
        let parameters = neox_model::parameter_count(&without_positions, vocab) as f64;
        ("hidden_size", "parameters", parameters * per_parameter)
    } else {
        let rows = first_mlp_width(model).max(qkv_width(model)).max(vocab as f64);
        ("hidden_size", "one matrix", 4.0 * hidden * rows)
    };
    vec![("max_position_embeddings", "positions", positions), weights]
}

fn qkv_width(model: &Model) -> f64 {
    model.hidden as f64 * (1.0 + 2.0 * model.kv_heads as f64 / model.heads as f64)
}

fn first_mlp_width(model: &Model) -> f64 {
    model.intermediate as f64 * if model.gated { 2.0 } else { 1.0 }
}

/// The elements of one token that the backward pass cannot do without.
fn kept_per_token(model: &Model, recompute_layers: Option<usize>) -> f64 {
    let [layers, hidden, inner] =
        [model.layers, model.hidden, model.intermediate].map(|n| n as f64);
    let norms = if model.shared_norm { 1.0 } else { 2.0 };
    // A norm keeps the queries and keys that it was given.
    let qk_norm = if model.qk_norm { (qkv_width(model) + hidden) / 2.0 } else { 0.0 };
    let attention = qkv_width(model) + qk_norm + hidden;
    let block = norms * hidden + attention + first_mlp_width(model) + inner;
    let live_blocks = recompute_layers.map_or(layers, |count| layers.min(count as f64));
    layers * hidden + live_blocks * block
}

fn check(mut shares: Vec<Share>) -> Result<(), (&'static str, String)> {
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
        "this needs at least {needed}, {largest} of it for {purpose}, and this machine has {available}"
    );
    Err((key, problem))
}
