//! The host's memory and cores.

use std::num::NonZero;

use indicatif::HumanBytes;
use neox_config::Model;
use sysinfo::{CpuRefreshKind, System};

use crate::cgroup;

/// This machine's memory and swap, or its container's or batch job's share of them. `None` on a
/// system that does not say.
pub fn host_capacity() -> Option<u64> {
    let system = host();
    let memory = system.total_memory();
    (memory > 0).then(|| cgroup::capacity(memory, system.total_swap()))
}

fn host() -> System {
    let mut system = System::new();
    system.refresh_memory();
    system
}

/// What no program holds now.
pub fn host_free_bytes() -> u64 {
    host().available_memory()
}

/// Refuses to load a model, in elements of `size` bytes, that the host cannot hold. A model on a GPU
/// needs room there only for the tensor that is on its way.
pub fn check_model_fits(
    model: &Model,
    vocab: usize,
    size: f64,
    on_host: bool,
) -> Result<(), String> {
    let weights = if on_host {
        ("parameters", model.parameter_count(vocab) as f64 * size)
    } else {
        let rows = model.first_mlp_width().max(model.qkv_width()).max(vocab);
        ("one matrix", 4.0 * model.hidden as f64 * rows as f64)
    };
    let positions = ("positions", model.position_table_bytes(1));
    let (purpose, largest) = if positions.1 > weights.1 { positions } else { weights };
    let needed = (weights.1 + positions.1) as u64;
    match host_capacity().filter(|&capacity| needed > capacity) {
        None => Ok(()),
        Some(capacity) => {
            let [needed, largest, capacity] = [needed, largest as u64, capacity].map(HumanBytes);
            Err(format!(
                "this needs at least {needed}, {largest} of it for {purpose}, and this machine has {capacity}"
            ))
        }
    }
}

/// Gives this process its share of the machine's cores, unless the user has chosen. Ranks that are
/// not bound to cores would each take all of them.
pub fn share_cores(sharers: usize) {
    if sharers > 1 && std::env::var_os("RAYON_NUM_THREADS").is_none() {
        let mut system = System::new();
        system.refresh_cpu_list(CpuRefreshKind::nothing());
        let allowed = std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads = (system.cpus().len() / sharers).clamp(1, allowed);
        // A caller that has made the pool already has chosen too.
        let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
    }
}
