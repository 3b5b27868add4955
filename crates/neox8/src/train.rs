//! `neox8 train`.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use lowbit_ranks::{Fault, World};
use neox_config::Config;
use neox_device::DeviceChoice;
use neox_metrics::{Row, TerminalLog, UpstreamLog};
use neox_setup::MemoryLimit;
use neox_store::best_checkpoint;
use neox_train::{Event, Job};

use crate::config_args::{ConfigArgs, parse_limit};
use crate::output::{BAD_INPUT, Failure, note, result};
use crate::run_folder::RunFolder;
use crate::signals::Signals;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigArgs,
    #[arg(long, default_value_t, help = DeviceChoice::NAMES)]
    device: DeviceChoice,
    /// Refuse to start if the memory plan is over this size, such as 8GiB, or `unlimited`
    /// [default: what the device has].
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    memory: Option<MemoryLimit>,
    /// Show live curves in the terminal. To save and stop, press q and then s.
    #[arg(long)]
    dashboard: bool,
    /// Under mpirun or srun, stop if a rank has waited this long for the others in training.
    #[arg(long, value_name = "SECONDS", default_value_t = 1800, value_parser = clap::value_parser!(u64).range(1..))]
    rank_timeout: u64,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let world = World::join().map_err(|error| Failure::BadInput(error.to_string()))?;
    let leads = world.ranks().rank() == 0;
    let outcome = train(&world, args);
    let faults = world.leave(outcome.as_ref().err().map(Failure::fault));
    // A launcher stops all ranks once one has failed. So the others end well, and leave the leader
    // the time to say why, and the exit code to give.
    match faults.into_iter().enumerate().find_map(|(rank, fault)| Some((rank, fault?))) {
        _ if !leads => Ok(()),
        Some((rank @ 1.., Fault { code, message })) => {
            Err(Failure::of(format!("rank {rank}: {message}"), code == BAD_INPUT))
        }
        _ => outcome.map(Signals::pass_on),
    }
}

fn train(world: &World, args: Args) -> Result<Signals, Failure> {
    let Args { config, device, memory, dashboard, rank_timeout } = args;
    if dashboard && world.ranks().size() > 1 {
        let problem = "--dashboard is for one process; `neox8 report` shows a run of several";
        return Err(Failure::BadInput(problem.to_owned()));
    }
    if dashboard && !(io::stdin().is_terminal() && io::stdout().is_terminal()) {
        let problem = "--dashboard needs a terminal as standard input and standard output";
        return Err(Failure::BadInput(problem.to_owned()));
    }
    let (sources, leads) = (config.sources(), world.ranks().rank() == 0);
    let mut config = Config::load(&sources)?;
    // A device that is missing is left to the job, where the ranks agree on their refusals.
    if world.neighbours().rank() == 0 {
        device.warnings().into_iter().flatten().for_each(note);
    }
    let folder = RunFolder::new(world, &config, &sources)?;
    if let Some(folder) = &folder {
        config = folder.apply(&config)?;
    }
    let mut job = Job::prepare(world, &config, device, memory.unwrap_or_default())?;
    if let Some(mut folder) = folder.filter(|_| leads) {
        folder.keep();
        note(format_args!(
            "saving to {0}; to resume this run, add --out {0}",
            folder.path.display()
        ));
    }
    world.limit_waits(Duration::from_secs(rank_timeout));
    // Until here there has been nothing to save, and a signal has ended the process at once.
    let signals = Signals::catch(leads)
        .map_err(|error| Failure::Run(format!("cannot catch signals: {error}")))?;
    let mut log = Log::new(&job, world);
    let (hold, held) = channel();
    let held = Held(held);
    (job.with_dashboard, job.stop) = (dashboard, signals.stop.clone());
    job.train(move |event| {
        let line = match event {
            Event::Note(text) => Some(Line::Note(text)),
            Event::Row(row) => log.line(&row).map(Line::Result),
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
    Ok(signals)
}

/// People get a log that they can read, and programs the one that they know.
enum Log {
    Terminal(TerminalLog),
    Upstream(UpstreamLog),
}

impl Log {
    fn new(job: &Job, world: &World) -> Self {
        let (run, description) = (job.run(), &job.prepared.description);
        if !io::stdout().is_terminal() || world.has_launcher() {
            return Self::Upstream(UpstreamLog::new(run, description.vocab));
        }
        let compares = job.prepared.setup.resume.as_ref().is_some_and(|resumed| {
            resumed.description().validation_fingerprint == description.validation_fingerprint
        });
        let best = run.checkpoints.save.as_deref().filter(|_| compares).and_then(best_checkpoint);
        Self::Terminal(TerminalLog::new(run, best.map(|best| best.loss)))
    }

    fn line(&mut self, row: &Row) -> Option<String> {
        match (self, row) {
            (Self::Terminal(log), Row::Step(row)) => log.step(row, Instant::now()),
            (Self::Terminal(log), Row::Evaluation(row)) => Some(log.evaluation(row)),
            (Self::Upstream(log), Row::Step(row)) => log.step(row),
            (Self::Upstream(_), Row::Evaluation(row)) => Some(UpstreamLog::evaluation(row)),
        }
    }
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
