//! When a run counts as diverged, and what it does then.

use crate::reader::Reader;
use crate::{Divergence, Error};

const ROLLBACKS: &str = "quantization.divergence.rollbacks";

pub(super) fn read(keys: &mut Reader, saves: bool) -> Result<Divergence, Error> {
    let usual = Divergence::default();
    let max_skips =
        keys.u32("quantization.divergence.max_skips", 1..=u32::MAX)?.unwrap_or(usual.max_skips);
    let max_spike_steps =
        keys.count("quantization.divergence.max_spike_steps")?.unwrap_or(usual.max_spike_steps);
    let rollbacks = keys.u32(ROLLBACKS, 0..=u32::MAX)?.unwrap_or(usual.rollbacks);
    if rollbacks > 0 && !saves {
        return Err(keys.error(ROLLBACKS, "it needs checkpoints; give --out or set `save`"));
    }
    let steps_before = keys.effective_if(rollbacks > 0, |keys| {
        keys.whole("quantization.divergence.steps_before", 0..=u64::MAX)
    })?;
    Ok(Divergence {
        max_skips,
        max_spike_steps,
        rollbacks,
        steps_before: steps_before.unwrap_or(usual.steps_before),
    })
}
