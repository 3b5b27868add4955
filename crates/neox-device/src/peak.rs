//! The most memory that a run has held.

use burn::tensor::Device;
use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::DeviceChoice;

/// The most memory that this process has had resident. Only Linux keeps that figure; elsewhere
/// this is the present one.
pub fn peak_resident_bytes() -> u64 {
    let high_water_mark = || {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
        Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
    };
    high_water_mark().or_else(resident_bytes).unwrap_or(0)
}

fn resident_bytes() -> Option<u64> {
    let (mut system, pid) = (System::new(), sysinfo::get_current_pid().ok()?);
    let memory = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
    system.process(pid).map(Process::memory)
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
