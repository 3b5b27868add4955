//! The command line's grammar.

use std::path::PathBuf;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use neox_device::DeviceChoice;

use crate::config_args::typed_path;
use crate::eval::EvalArgs;
use crate::export::ExportArgs;
use crate::generate::GenerateArgs;
use crate::preprocess::PreprocessArgs;
use crate::samples::SamplesArgs;
use crate::{compare, plan, report, train};

/// Train GPT-NeoX models from GPT-NeoX's own configs and data, with 8-bit Adam and FP16 loss
/// scaling.
#[derive(Parser)]
#[command(name = "neox8", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Train a small model on built-in text for about a minute, and write a sample and a report.
    #[command(after_help = "Example:\n  neox8 demo --out runs/demo")]
    Demo {
        /// Keep the checkpoint, metrics and report in this folder. Without it, only the report is
        /// kept, as neox8-demo.html.
        #[arg(long, value_name = "DIR", value_parser = typed_path())]
        out: Option<PathBuf>,
        #[arg(long, default_value_t, help = DeviceChoice::NAMES)]
        device: DeviceChoice,
    },
    /// Train or fine-tune a model, or resume the run that --out holds.
    #[command(after_help = "Examples:\n  \
        neox8 train configs/laptop.yml --data corpus.jsonl --tokenizer bytes --out runs/first\n  \
        neox8 train --from EleutherAI/pythia-70m --data my.jsonl --out runs/mine\n  \
        neox8 train --recipe lora --from EleutherAI/pythia-160m --data my.jsonl --out runs/lora\n  \
        mpirun -n 4 neox8 train configs/laptop.yml --data corpus.jsonl --tokenizer bytes --out runs/four")]
    Train(train::Args),
    /// List the devices that this build can use here, with their memory, precisions and kernels.
    #[command(after_help = "Example:\n  neox8 devices")]
    Devices {
        /// Print one JSON object.
        #[arg(long)]
        json: bool,
    },
    /// Check a config and predict its peak memory, without data and without training.
    Plan(plan::Args),
    /// Train one config at several precisions, and compare loss, memory, speed and energy.
    Compare(compare::Args),
    #[command(name = compare::WORKER, hide = true)]
    CompareWorker,
    /// Write one HTML page with the plots of one run or of several.
    Report(report::Args),
    /// Measure a model's loss, perplexity and bits per byte, and how many answers it gets right.
    #[command(after_help = "Examples:\n  \
        neox8 eval runs/mine --data held-out.jsonl\n  \
        neox8 eval runs/mine --data held-out.csv --fields ticket,label --exact-match")]
    Eval(EvalArgs),
    /// Continue a prompt with a model, or have it answer one.
    #[command(after_help = "Examples:\n  \
        neox8 generate EleutherAI/pythia-70m --prompt \"Once upon a time\" --temperature 0.8\n  \
        neox8 generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --interactive\n  \
        neox8 generate runs/mine --prompts new.csv --output answers.jsonl\n  \
        neox8 generate runs/mine text_generation.yml")]
    Generate(GenerateArgs),
    /// Write a model as a folder that transformers loads.
    #[command(after_help = "Example:\n  neox8 export runs/mine --to hf/mine")]
    Export(ExportArgs),
    /// Print one training sample, as a JSON list of token ids or as text.
    #[command(
        after_help = "Example:\n  neox8 samples configs/laptop.yml --data corpus.jsonl --tokenizer bytes --index 0 --text"
    )]
    Samples(SamplesArgs),
    /// Tokenise text or JSON Lines into GPT-NeoX's .bin and .idx files.
    #[command(
        after_help = "Example:\n  neox8 preprocess --input corpus.jsonl --output-prefix data/corpus --tokenizer EleutherAI/pythia-14m --append-eod"
    )]
    Preprocess(PreprocessArgs),
    /// Print a script that has a shell complete neox8's commands and flags.
    #[command(
        after_help = "Example:\n  neox8 completions bash > ~/.local/share/bash-completion/completions/neox8"
    )]
    Completions {
        /// The shell to write it for.
        shell: Shell,
    },
}

pub fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "neox8", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As a shell would, as far as the examples need: quotes, and a stop at a redirection.
    fn words(line: &str) -> Vec<&str> {
        let command = line.split(['>', '|', '<']).next().unwrap();
        let pieces = command.split(['"', '\'']).enumerate();
        pieces
            .flat_map(
                |(n, piece)| {
                    if n % 2 == 0 { piece.split_whitespace().collect() } else { vec![piece] }
                },
            )
            .collect()
    }

    #[test]
    fn every_commands_help_has_examples_that_parse() {
        for command in Cli::command().get_subcommands_mut().filter(|it| !it.is_hide_set()) {
            let (name, help) =
                (command.get_name().to_owned(), command.render_long_help().to_string());
            let start = format!("neox8 {name}");
            let given = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples: Vec<_> =
                given.lines().filter(|line| line.trim().starts_with(&start)).collect();
            assert!(!examples.is_empty() && help.contains(&start), "{name} has no example");
            for example in examples {
                if let Err(error) = Cli::try_parse_from(words(example)) {
                    panic!("{example}\n{error}");
                }
            }
        }
    }
}
