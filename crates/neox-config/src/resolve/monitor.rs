//! Precision monitoring: its interval and its thresholds.

use crate::reader::{Bounds, Reader};
use crate::{Error, Monitor, Precision};

pub(super) fn read(
    keys: &mut Reader,
    precision: Precision,
    in_int8: bool,
) -> Result<Option<Monitor>, Error> {
    let interval = keys.whole("quantization.monitor.interval", 0..=u64::MAX)?;
    let on = interval != Some(0);
    let in_fp16 = on && matches!(precision, Precision::Fp16(_));
    let mut bound = |name: &str, bounds, effective| {
        keys.effective_if(effective, |keys| {
            keys.number(&format!("quantization.monitor.{name}"), bounds)
        })
    };
    let monitor = Monitor {
        interval,
        max_update_error: bound("max_update_error", Bounds::NonNegative, on)?,
        max_underflow: bound("max_underflow", Bounds::Fraction, in_fp16)?,
        max_near_overflow: bound("max_near_overflow", Bounds::Fraction, in_fp16)?,
        max_lost_updates: bound("max_lost_updates", Bounds::Fraction, on)?,
        max_skipped: bound("max_skipped", Bounds::Fraction, in_fp16)?,
        max_int8_error: bound("max_int8_error", Bounds::NonNegative, on && in_int8)?,
    };
    Ok(on.then_some(monitor))
}
