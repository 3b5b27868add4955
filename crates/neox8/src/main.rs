//! The `neox8` command.

mod args;
mod compare;
mod config_args;
mod demo;
mod devices;
mod eval;
mod eval_preferences;
mod exact_match;
mod export;
mod form_args;
mod generate;
mod largest;
mod model_args;
mod model_card;
mod output;
mod plan;
mod preprocess;
mod report;
mod results_file;
mod run_folder;
mod samples;
mod signals;
mod train;

use std::process::ExitCode;

use clap::Parser;

use args::{Cli, Command};
use output::{Failure, note, result};

#[global_allocator]
static ALLOCATOR: neox_alloc::Allocator = neox_alloc::Allocator;

fn main() -> ExitCode {
    // SAFETY: no other thread has started.
    unsafe { neox_alloc::keep_memory_between_steps() };
    signals::survive_file_size_limit();
    let cli = Cli::try_parse().unwrap_or_else(|error| output::refuse_arguments(error));
    let outcome = match cli.command {
        Command::Demo { out, device } => demo::run(out, device),
        Command::Train(args) => train::run(args),
        Command::Devices { json } => devices::run(json),
        Command::Plan(args) => plan::run(args),
        Command::Compare(args) => compare::run(args),
        Command::CompareWorker => neox_compare::serve(|line| note(line)).map_err(Into::into),
        Command::Report(args) => report::run(args),
        Command::Eval(args) => eval::run(args),
        Command::Generate(args) => generate::run(args),
        Command::Export(args) => export::run(args),
        Command::Samples(args) => samples::run(args),
        Command::Preprocess(args) => preprocess::run(args),
        Command::Completions { shell } => {
            result(args::completions(shell));
            Ok(())
        }
    };
    neox_device::finish_launches();
    outcome
        .and_then(|()| output::check_results())
        .map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
