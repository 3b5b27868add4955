//! Writes `usage.jsonl` from a thread of its own: one reading of a GPU can take milliseconds, for
//! which the training loop must not leave it idle.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use neox_device::DeviceChoice;
use neox_metrics::StepRow;

use super::nvml::Gpu;
use super::rapl::{POWERCAP, Rapl};
use super::{FILE, Reading, Row};
use crate::Error;

/// NVIDIA's energy counter moves about ten times a second.
const PERIOD: Duration = Duration::from_millis(200);

type Sensor = Box<dyn FnMut() -> Reading + Send>;

pub(crate) struct Recorder {
    path: PathBuf,
    clock: Clock,
    /// `None` ends the thread.
    steps: Sender<Option<Row>>,
    thread: JoinHandle<io::Result<()>>,
}

/// Seconds since 1970, which do not jump when the system's clock is set.
#[derive(Clone, Copy)]
struct Clock(Duration, Instant);

impl Clock {
    fn now(self) -> f64 {
        (self.0 + self.1.elapsed()).as_secs_f64()
    }
}

impl Recorder {
    /// `note` hears why the device cannot be metered, if it cannot.
    pub fn start(folder: &Path, device: DeviceChoice, note: fn(&str)) -> Result<Self, Error> {
        let sensor =
            sensor(device).inspect_err(|why| note(&format!("energy is not available: {why}")));
        Self::with_sensor(folder, sensor.ok())
    }

    fn with_sensor(folder: &Path, sensor: Option<Sensor>) -> Result<Self, Error> {
        let path = folder.join(FILE);
        let file = File::options().create(true).append(true).open(&path);
        let file = file.map_err(|cause| unwritable(&path, cause))?;
        let clock = Clock(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now());
        let (steps, received) = channel();
        let thread = thread::spawn(move || record(file, sensor, &received, clock));
        Ok(Self { path, clock, steps, thread })
    }

    /// What to call as each step ends. The first of a process fills caches, and is left out.
    pub fn steps(&self) -> impl FnMut(&StepRow) + use<> {
        let (steps, clock, mut is_warm) = (self.steps.clone(), self.clock, false);
        move |&StepRow { elapsed, tokens_per_s, .. }| {
            if std::mem::replace(&mut is_warm, true) {
                let end = clock.now();
                let time = end - elapsed.as_secs_f64()..end;
                // If the thread has failed, `finish` says why.
                let _ = steps.send(Some(Row::Step { time, tokens_per_s }));
            }
        }
    }

    pub fn finish(self) -> Result<(), Error> {
        let _ = self.steps.send(None);
        let written = self.thread.join().expect("recording does not panic");
        written.map_err(|cause| unwritable(&self.path, cause))
    }
}

fn sensor(device: DeviceChoice) -> Result<Sensor, String> {
    match device {
        DeviceChoice::Cuda(index) => {
            let mut gpu = Gpu::open(index)?;
            Ok(Box::new(move || gpu.read()))
        }
        DeviceChoice::Cpu | DeviceChoice::CubeCpu => {
            let mut rapl = Rapl::open(Path::new(POWERCAP))?;
            Ok(Box::new(move || Reading { joules: rapl.joules(), gpu_utilisation: None }))
        }
        _ => Err(format!("neox8 has no sensor for --device {device}")),
    }
}

fn record(
    mut file: File,
    mut sensor: Option<Sensor>,
    steps: &Receiver<Option<Row>>,
    clock: Clock,
) -> io::Result<()> {
    // A process that was killed may have left half a line.
    if file.metadata()?.len() > 0 {
        file.write_all(b"\n")?;
    }
    let mut write = |row: Row| file.write_all(format!("{}\n", serde_json::json!(row)).as_bytes());
    let (mut since, mut due) = (clock.now(), Instant::now() + PERIOD);
    loop {
        match steps.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Ok(Some(step)) => write(step)?,
            Ok(None) | Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(RecvTimeoutError::Timeout) => {
                if let Some(read) = &mut sensor {
                    let (reading, now) = (read(), clock.now());
                    write(Row::Reading { time: since..now, reading })?;
                    since = now;
                }
                due = Instant::now() + PERIOD;
            }
        }
    }
}

fn unwritable(path: &Path, cause: io::Error) -> Error {
    Error::Run(format!("cannot write {}: {cause}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::usage::Usage;

    #[test]
    fn readings_and_steps_of_two_processes_come_back_less_the_first_step_of_each() {
        let folder = tempfile::tempdir().unwrap();
        let (tell, told) = channel();
        let sensor = move || {
            let _ = tell.send(());
            Reading { joules: Some(1.0), gpu_utilisation: Some(0.5) }
        };
        for sensor in [Some(Box::new(sensor) as Sensor), None] {
            let started = Instant::now();
            let recorder = Recorder::with_sensor(folder.path(), sensor).unwrap();
            // By the second reading, the first is written.
            told.iter().take(2).for_each(drop);
            let mut step = recorder.steps();
            for tokens_per_s in [1.0, 80.0] {
                step(&StepRow { tokens_per_s, elapsed: started.elapsed(), ..Default::default() });
            }
            recorder.finish().unwrap();
        }
        let usage = Usage::read(folder.path()).unwrap();
        assert_eq!((usage.tokens_per_s, usage.gpu_utilisation), (Some(80.0), Some(0.5)));
        assert!(usage.joules_per_token.is_some_and(|joules| joules <= 1.0 / 0.2 / 80.0));
    }
}
