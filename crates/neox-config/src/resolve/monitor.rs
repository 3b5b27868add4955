//! Precision monitoring: its interval and its thresholds.

use lowbit_spec::{MonitorConfig, Setting};

use crate::reader::Reader;
use crate::{Error, Precision};

pub(super) fn read(
    keys: &mut Reader,
    precision: Precision,
    in_int8: bool,
) -> Result<Option<MonitorConfig>, Error> {
    let mut monitor = MonitorConfig::new();
    let interval = keys.whole("quantization.monitor.interval", 0..=u64::MAX)?;
    monitor.interval = interval.unwrap_or(monitor.interval);
    let on = monitor.interval > 0;
    for Setting { name, bounds, .. } in monitor.settings() {
        let applies = match name {
            "interval" | "sample_len" => continue,
            "max_underflow" | "max_near_overflow" | "max_skipped" => {
                matches!(precision, Precision::Fp16(_))
            }
            "max_int8_error" => in_int8,
            _ => true,
        };
        let key = format!("quantization.monitor.{name}");
        let bound = keys.effective_if(on && applies, |keys| keys.setting(&key, bounds))?;
        bound.into_iter().for_each(|bound| monitor.set(name, bound));
    }
    Ok(on.then_some(monitor))
}
