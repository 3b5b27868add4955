//! `neox8 train` and `neox8 samples`.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{Receiver, channel};

use neox_train::{DeviceChoice, Event, Job, MemoryLimit, UpstreamLog};

use crate::args::ConfigArgs;
use crate::output::{Failure, note, result};
use crate::signals::Signals;

pub fn run(
    config: ConfigArgs,
    device: DeviceChoice,
    memory: Option<MemoryLimit>,
    dashboard: bool,
) -> Result<(), Failure> {
    if dashboard && !(io::stdin().is_terminal() && io::stdout().is_terminal()) {
        let problem = "--dashboard needs a terminal as standard input and standard output";
        return Err(Failure::BadInput(problem.to_owned()));
    }
    let job = Job::prepare_within(&config.load()?, device, memory.unwrap_or_default())?
        .with_dashboard(dashboard);
    // Until here there has been nothing to save, and a signal has ended the process at once.
    let signals =
        Signals::catch().map_err(|error| Failure::Run(format!("cannot catch signals: {error}")))?;
    let mut log = UpstreamLog::new(job.run(), job.vocab());
    let (hold, held) = channel();
    let held = Held(held);
    job.with_stop(signals.stop.clone()).train(move |event| {
        let line = match event {
            Event::Note(text) => Some(Line::Note(text)),
            Event::Step(record) => log.step(&record).map(Line::Result),
            Event::Evaluation(evaluation) => {
                Some(Line::Result(UpstreamLog::evaluation(&evaluation)))
            }
            Event::Breakdown(breakdown) => Some(Line::Result(breakdown.to_string())),
        };
        match line {
            Some(line) if dashboard && line.goes_to_a_terminal() => {
                hold.send(line).expect("`Held` outlives the run");
            }
            line => line.into_iter().for_each(Line::print),
        }
    })?;
    drop(held);
    signals.pass_on();
    Ok(())
}

pub fn samples(config: ConfigArgs, index: u64) -> Result<(), Failure> {
    let tokens = neox_train::training_sample(&config.load()?, index)?;
    result(serde_json::json!(tokens));
    Ok(())
}

enum Line {
    Note(String),
    Result(String),
}

impl Line {
    fn goes_to_a_terminal(&self) -> bool {
        match self {
            Self::Note(_) => io::stderr().is_terminal(),
            Self::Result(_) => io::stdout().is_terminal(),
        }
    }

    fn print(self) {
        match self {
            Self::Note(text) => note(text),
            Self::Result(text) => result(text),
        }
    }
}

/// Lines that the dashboard would draw over. They are printed once it has closed, however it does.
struct Held(Receiver<Line>);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.try_iter().for_each(Line::print);
    }
}
