//! Refuses what cannot fit, before the system kills it.

use burn::tensor::Device;
use indicatif::HumanBytes;
use neox_config::Model;
use sysinfo::System;

use super::cgroup;
use crate::plan::{Advisor, position_tables};
use crate::setup::Setup;
use crate::{Advice, DeviceChoice, Error, Plan};

/// The memory that a run's [`Plan`] is held against.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryLimit {
    /// What the device has: [`host_capacity`], or a GPU's own memory.
    #[default]
    Device,
    /// This many bytes, whatever the device has.
    Bytes(u64),
    /// No plan is too large.
    Unlimited,
}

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

/// Refuses a run whose plan is over the limit, with settings that fit. The device has `sharers` of
/// its ranks. Returns a note for the user.
pub(crate) fn check_fits(
    setup: &Setup,
    vocab: usize,
    (choice, device): (DeviceChoice, &Device),
    limit: MemoryLimit,
    sharers: usize,
) -> Result<String, Error> {
    let Setup { config, run, .. } = setup;
    let plan = Plan::new(run, vocab, choice)?;
    let (peak, on_host) = (plan.memory.total(), choice.uses_host_memory());
    let each = if run.parallel.ranks() > 1 { " in each rank" } else { "" };
    let mut note = format!("memory should peak at about {}{each}", HumanBytes(peak));
    let (bytes, holder) = match limit {
        MemoryLimit::Unlimited => return Ok(note),
        MemoryLimit::Bytes(bytes) => (Some(bytes), "--memory allows".to_owned()),
        MemoryLimit::Device => {
            let (bytes, place) = match on_host {
                true => (host_capacity(), "this machine".to_owned()),
                false => (choice.capacity(device), choice.to_string()),
            };
            let each = if sharers > 1 {
                format!("each of the {sharers} ranks on ")
            } else {
                String::new()
            };
            (bytes.map(|bytes| bytes / sharers as u64), format!("{each}{place} has"))
        }
    };
    match bytes {
        Some(bytes) if peak > bytes => {
            let advice = Advisor::new(setup, vocab, choice).within(bytes)?;
            let [tensors, peak, bytes] = [plan.in_use(), peak, bytes].map(HumanBytes);
            let order = match plan.heaviest_key {
                "train_iters" => format!(
                    ", {} for the order of the samples, which grows with the run,",
                    HumanBytes(run.data.order_bytes)
                ),
                _ => String::new(),
            };
            let problem = format!(
                "this run needs at least {tensors} for its tensors{order} and about {peak} in all, and \
                 {holder} {bytes}.\n{}\nTo start it anyway, give `train` --memory unlimited.",
                Advice::describe(&advice),
            );
            return Err(Error::input(config.origin(plan.heaviest_key), problem));
        }
        Some(_) => {}
        None => note += &format!("; {choice} does not say how much it has"),
    }
    if !on_host {
        check_model_fits(&run.model, vocab, size_of::<f32>(), false)
            .map_err(|problem| Error::input(config.origin(plan.heaviest_key), problem))?;
    } else if let Some(free) = Some(host().available_memory()).filter(|it| (1..peak).contains(it)) {
        // Other programs may yet let go of theirs, so this is no ground for a refusal.
        note += &format!(", and only {} is free now", HumanBytes(free));
    }
    Ok(note)
}

/// Refuses to load a model, in elements of `size` bytes, that the host cannot hold. A model on a GPU
/// needs room there only for the tensor that is on its way.
pub(crate) fn check_model_fits(
    model: &Model,
    vocab: usize,
    size: usize,
    on_host: bool,
) -> Result<(), String> {
    let weights = if on_host {
        ("parameters", neox_model::parameter_count(model, vocab) as f64 * size as f64)
    } else {
        let rows = model.first_mlp_width().max(model.qkv_width()).max(vocab);
        ("one matrix", 4.0 * model.hidden as f64 * rows as f64)
    };
    let positions = ("positions", position_tables(model));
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
