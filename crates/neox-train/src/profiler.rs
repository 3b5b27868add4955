//! Time and memory by phase, for `wall_clock_breakdown`, `profile` and `memory_profiling`, and
//! ranges for Nsight.

use std::path::PathBuf;
use std::time::Instant;

use burn::tensor::Device;
use neox_config::{Profile, Run};
use neox_device::{DeviceChoice, PeakMemory, Ranges};
use neox_metrics::{Breakdown, Phase, StepRow, Trace, WriteError};

use crate::meter::Meter;
use crate::{Error, Trainer};

/// Follows a run from phase to phase. It waits for the device only in a step that is timed,
/// or whose memory is measured.
pub(crate) struct Profiler {
    pub meter: Meter,
    pub peak: PeakMemory,
    device: Device,
    times_every_step: bool,
    profile: Option<Profile>,
    trace: Trace,
    ranges: Ranges,
    /// The step under way, to which the saving and evaluation after it belong too.
    step: Option<u64>,
    open: Option<(Phase, Instant)>,
    /// The first wait that failed, until [`leave`](Self::leave) can report it.
    failure: Option<Error>,
    since_row: Breakdown,
    since_line: Breakdown,
    steps_since_line: u32,
}

impl Profiler {
    /// The profiler of a run that has done `done` steps. `note` hears what it cannot deliver.
    pub fn new(
        run: &Run,
        done: u64,
        choice: DeviceChoice,
        device: &Device,
        mut meter: Meter,
        mut note: impl FnMut(String),
    ) -> Self {
        let ranges = Ranges::on(choice);
        if let Some(Profile { steps, .. }) = &run.profile {
            let (start, stop) = (*steps.start(), *steps.end());
            if start.max(done + 1) > stop.min(run.steps.train) {
                note(format!(
                    "there will be no trace: none of the steps to come is between \
                     `profile_step_start` ({start}) and `profile_step_stop` ({stop})"
                ));
            }
            if let Err(why) = &ranges {
                note(format!("there will be no NVTX ranges: {why}"));
            }
        }
        meter.obstacle().into_iter().map(str::to_owned).for_each(note);
        meter.cross(None);
        Self {
            meter,
            peak: PeakMemory::new(choice, device),
            device: device.clone(),
            times_every_step: run.wall_clock_breakdown,
            profile: run.profile.clone(),
            trace: Trace::new(format!("neox8 on {choice}")),
            ranges: ranges.unwrap_or_default(),
            step: None,
            open: None,
            failure: None,
            since_row: Breakdown::default(),
            since_line: Breakdown::default(),
            steps_since_line: 0,
        }
    }

    pub fn begin_step(&mut self, step: u64) {
        self.step = Some(step);
        self.meter.begin_step();
        self.steps_since_line += u32::from(self.is_timing());
    }

    /// Ends the open phase, if there is one, and begins another.
    pub fn enter(&mut self, phase: Phase) {
        self.meter.cross(Some(phase));
        self.open = self.border().map(|now| (phase, now));
        self.ranges.switch(Some(phase));
    }

    /// Ends the open phase.
    pub fn leave(&mut self) -> Result<(), Error> {
        self.meter.cross(None);
        self.border();
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Puts what was measured of the step that has just ended into its `row`.
    pub fn end_step(&mut self, trainer: &Trainer, row: &mut StepRow) {
        (row.peak_bytes, row.phase_ms) = (self.peak.update(), self.take_row());
        self.meter.end_step(trainer, row);
    }

    /// The time in each phase since the last call, for a row of the metrics.
    pub fn take_row(&mut self) -> Breakdown {
        std::mem::take(&mut self.since_row)
    }

    /// The mean of the steps that were timed since the last call, if any were.
    pub fn take_line(&mut self) -> Option<Breakdown> {
        let steps = std::mem::take(&mut self.steps_since_line);
        (steps > 0).then(|| std::mem::take(&mut self.since_line).mean_over(steps))
    }

    /// Whether the step under way is the last that `profile` asks for.
    pub fn is_at_end_of_trace(&self) -> bool {
        self.profile.as_ref().is_some_and(|profile| self.step == Some(*profile.steps.end()))
    }

    /// Writes the steps traced since the last call, if any, and returns their file.
    pub fn write_trace(&mut self) -> Result<Option<PathBuf>, WriteError> {
        self.profile.as_ref().map_or(Ok(None), |profile| self.trace.write(&profile.folder))
    }

    fn traced_step(&self) -> Option<u64> {
        self.step.filter(|step| self.profile.as_ref().is_some_and(|it| it.steps.contains(step)))
    }

    fn is_timing(&self) -> bool {
        self.times_every_step && self.step.is_some() || self.traced_step().is_some()
    }

    /// Closes the open phase. In a timed step, returns the time at which the device was done.
    fn border(&mut self) -> Option<Instant> {
        let now = self.is_timing().then(|| {
            if let Err(error) = self.device.sync() {
                self.failure.get_or_insert(burn_lowbit::Error::device(error).into());
            }
            Instant::now()
        });
        self.ranges.switch(None::<Phase>);
        if let (Some((phase, started)), Some(now)) = (self.open.take(), now) {
            self.since_row.add(phase, now - started);
            self.since_line.add(phase, now - started);
            if let Some(step) = self.traced_step() {
                self.trace.add(step, phase, started..now);
            }
        }
        now
    }
}
