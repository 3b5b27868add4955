//! Speed, GPU utilisation and energy, over training steps alone.
//!
//! `usage.jsonl` has the time of each step and of each reading of the sensor, from every process
//! that has worked on the variant. Only afterwards is it known which steps were typical.

mod nvml;
mod rapl;
mod recorder;

use std::ops::Range;
use std::path::Path;

use neox_report::{median, read_rows};
use serde::{Deserialize, Serialize};

use crate::Error;
pub(crate) use recorder::Recorder;

const FILE: &str = "usage.jsonl";
/// A step that is this many times slower than the median was compiling a kernel, or was held up.
const OUTLIER: f64 = 2.0;
/// The share of a reading's time that must lie in typical steps. The rest allows for their logging.
const COVERAGE: f64 = 0.9;

/// Times are in seconds since 1970.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Row {
    Step { time: Range<f64>, tokens_per_s: f64 },
    Reading { time: Range<f64>, reading: Reading },
}

/// What a sensor says of the time since it was last asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Reading {
    joules: Option<f64>,
    gpu_utilisation: Option<f64>,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Usage {
    pub tokens_per_s: Option<f64>,
    pub gpu_utilisation: Option<f64>,
    pub joules_per_token: Option<f64>,
}

impl Usage {
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let (mut steps, mut readings) = (Vec::new(), Vec::new());
        read_rows(&folder.join(FILE), |row| match row {
            Row::Step { time, tokens_per_s } => steps.push((time, tokens_per_s)),
            Row::Reading { time, reading } => readings.push((time, reading)),
        })?;
        Ok(Self::of(steps, readings))
    }

    fn of(steps: Vec<(Range<f64>, f64)>, mut readings: Vec<(Range<f64>, Reading)>) -> Self {
        let Some(speed) = median(steps.iter().map(|&(_, speed)| speed)) else {
            return Self::default();
        };
        let typical = steps.into_iter().filter(|(_, own)| own * OUTLIER >= speed);
        let mut typical: Vec<_> = typical.map(|(time, _)| time).collect();
        // Another machine's clock may be behind that of the one before it.
        typical.sort_by(|a, b| a.start.total_cmp(&b.start));
        readings.retain(|(time, _)| overlap(time, &typical) >= COVERAGE * length(time));

        let metered = readings.iter().filter_map(|(time, it)| Some((it.joules?, length(time))));
        let watts = metered.reduce(|a, b| (a.0 + b.0, a.1 + b.1)).map(|(joules, s)| joules / s);
        Self {
            tokens_per_s: Some(speed),
            // The driver averages over up to a second, so some readings still speak of a pause.
            gpu_utilisation: median(readings.iter().filter_map(|(_, it)| it.gpu_utilisation)),
            // Some virtual machines show a counter that never moves.
            joules_per_token: watts.filter(|&watts| watts > 0.0).map(|watts| watts / speed),
        }
    }
}

fn length(time: &Range<f64>) -> f64 {
    time.end - time.start
}

/// How much of `time` lies in `steps`, which are in order.
fn overlap(time: &Range<f64>, steps: &[Range<f64>]) -> f64 {
    let later = &steps[steps.partition_point(|step| step.end <= time.start)..];
    let within = later.iter().take_while(|step| step.start < time.end);
    within.map(|step| step.end.min(time.end) - step.start.max(time.start)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn start_up_compilation_and_evaluation_count_in_no_figure() {
        // Steps of 100 tokens take a second at 300 W. The one from 12 s to 22 s compiles a kernel.
        let spans = [10.0..11.0, 11.0..12.0, 12.0..22.0, 22.0..23.0, 40.0..41.0];
        let steps = spans.clone().map(|time| (time.clone(), 100.0 / length(&time)));
        let reading = |quarter: u32| {
            let time = f64::from(quarter) / 4.0..f64::from(quarter + 1) / 4.0;
            let busy = spans.iter().any(|it| length(it) == 1.0 && it.contains(&time.start));
            let (watts, utilisation) = if busy { (300.0, 0.9) } else { (60.0, 0.0) };
            (time, Reading { joules: Some(watts / 4.0), gpu_utilisation: Some(utilisation) })
        };
        let Usage { tokens_per_s, gpu_utilisation, joules_per_token } =
            Usage::of(steps.to_vec(), (0..200).map(reading).collect());
        assert_eq!([tokens_per_s, gpu_utilisation, joules_per_token], [100.0, 0.9, 3.0].map(Some));

        let still = (10.0..11.0, Reading { joules: Some(0.0), gpu_utilisation: None });
        let unmetered = Usage { tokens_per_s: Some(100.0), ..Usage::default() };
        assert_eq!(Usage::of(steps.to_vec(), vec![still]), unmetered);
    }
}
