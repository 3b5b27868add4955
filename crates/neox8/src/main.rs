//! The `neox8` command.

mod args;
mod demo;
mod output;
mod preprocess;

use std::process::ExitCode;

use clap::Parser;
use neox_train::{Event, Job, UpstreamLog};

use args::{Cli, Command, ConfigArgs};
use output::{Failure, note, result};

#[global_allocator]
static ALLOCATOR: neox_alloc::Allocator = neox_alloc::Allocator;

fn main() -> ExitCode {
    // SAFETY: no other thread has started.
    unsafe { neox_alloc::keep_memory_between_steps() };
    let outcome = match Cli::parse().command {
        Command::Demo { out, device } => demo::run(out, device),
        Command::Train { config, device } => train(config, device),
        Command::Samples { config, index } => samples(config, index),
        Command::Preprocess(args) => preprocess::run(args),
    };
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

fn train(config: ConfigArgs, device: neox_train::DeviceChoice) -> Result<(), Failure> {
    let job = Job::prepare(&config.load()?, device)?;
    let mut log = UpstreamLog::new(job.run(), job.vocab());
    job.train(move |event| match event {
        Event::Note(text) => note(text),
        Event::Step(record) => log.step(&record).into_iter().for_each(result),
        Event::Evaluation(evaluation) => result(UpstreamLog::evaluation(&evaluation)),
        Event::Breakdown(breakdown) => result(breakdown),
    })?;
    Ok(())
}

fn samples(config: ConfigArgs, index: u64) -> Result<(), Failure> {
    let tokens = neox_train::training_sample(&config.load()?, index)?;
    result(serde_json::json!(tokens));
    Ok(())
}
