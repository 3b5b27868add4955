//! Refuses what cannot fit, before the system kills it.

use burn::tensor::Device;
use indicatif::HumanBytes;
use neox_device::{DeviceChoice, check_model_fits, host_capacity, host_free_bytes};
use neox_plan::Advice;
use neox_store::Error;

use crate::Setup;
use crate::setup::blame;

/// The memory that a run's plan is held against.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemoryLimit {
    /// What the device has: the host's memory and swap, or a GPU's own memory.
    #[default]
    Device,
    /// This many bytes, whatever the device has.
    Bytes(u64),
    /// No plan is too large.
    Unlimited,
}

impl MemoryLimit {
    /// What a run may choose to fill, on a device that has `capacity` for `sharers` ranks. Of the
    /// host's memory, that is only what is free: to swap is slower than any micro batch.
    pub(crate) fn room(self, choice: DeviceChoice, capacity: Option<u64>, sharers: usize) -> u64 {
        let free = choice.uses_host_memory().then(host_free_bytes).filter(|&free| free > 0);
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Device => {
                capacity.into_iter().chain(free).min().unwrap_or(u64::MAX) / sharers as u64
            }
            Self::Unlimited => u64::MAX,
        }
    }
}

/// Refuses a run whose plan is over the limit, with settings that fit. The device has `sharers` of
/// its ranks, and the machine `neighbours`. Returns a note for the user.
pub(crate) fn check_fits(
    setup: &Setup,
    vocab: usize,
    (choice, device): (DeviceChoice, &Device),
    limit: MemoryLimit,
    [sharers, neighbours]: [usize; 2],
) -> Result<String, Error> {
    let Setup { config, run, .. } = setup;
    let plan = setup.plan(run, vocab, choice)?;
    let (peak, on_host) = (plan.memory.total(), choice.uses_host_memory());
    let each = if run.parallel.ranks() > 1 { " in each rank" } else { "" };
    let mut note = format!("memory should peak at about {}{each}", HumanBytes(peak));
    note.extend(plan.offloaded().map(|it| format!(", with {it}")));
    let (bytes, owner) = match limit {
        MemoryLimit::Unlimited => return Ok(note),
        MemoryLimit::Bytes(bytes) => (Some(bytes), "--memory allows".to_owned()),
        MemoryLimit::Device => {
            let place = if on_host { "this machine".to_owned() } else { choice.to_string() };
            (choice.capacity(device).map(|bytes| bytes / sharers as u64), holder(&place, sharers))
        }
    };
    match bytes {
        Some(bytes) if peak > bytes => {
            let advice = setup.advisor(vocab, choice).within(bytes)?;
            let [tensors, peak, bytes] = [plan.phases.highest(), peak, bytes].map(HumanBytes);
            let order = match plan.heaviest_key {
                "train_iters" => format!(
                    ", {} for the order of the samples, which grows with the run,",
                    HumanBytes(run.data.order_bytes)
                ),
                _ => String::new(),
            };
            let problem = format!(
                "this run needs at least {tensors} for its tensors{order} and about {peak} in all, and \
                 {owner} {bytes}.\n{}\nTo start it anyway, give `train` --memory unlimited.",
                Advice::describe(&advice),
            );
            return Err(Error::input(config.origin(plan.heaviest_key), problem));
        }
        Some(_) => {}
        None => note += &format!("; {choice} does not say how much it has"),
    }
    let share = host_capacity().map(|bytes| bytes / neighbours as u64);
    if let Some(share) = share.filter(|&share| plan.on_host > share) {
        let [offloaded, share] = [plan.on_host, share].map(HumanBytes);
        let problem = format!(
            "this run offloads {offloaded}{each} to the host, and {} {share}; give \
             `offload_optimizer` or `offload_param` the device `nvme`",
            holder("this machine", neighbours)
        );
        return Err(Error::input(config.origin("zero_optimization"), problem));
    }
    if !on_host {
        check_model_fits(&run.model, vocab, size_of::<f32>() as f64, false)
            .map_err(blame(config, plan.heaviest_key))?;
    } else if let Some(free) = Some(host_free_bytes()).filter(|it| (1..peak).contains(it)) {
        // Other programs may yet let go of theirs, so this is no ground for a refusal.
        note += &format!(", and only {} is free now", HumanBytes(free));
    }
    Ok(note)
}

fn holder(place: &str, ranks: usize) -> String {
    match ranks {
        ..=1 => format!("{place} has"),
        _ => format!("each of the {ranks} ranks on {place} has"),
    }
}
