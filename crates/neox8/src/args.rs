//! The command line's grammar.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand};
use neox_config::{Config, Sources};
use neox_train::DeviceChoice;

use crate::preprocess::PreprocessArgs;

/// Train GPT-NeoX models from GPT-NeoX's own configs and data, with 8-bit Adam and FP16 loss
/// scaling.
#[derive(Parser)]
#[command(name = "neox8", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

const DEVICES: &str = "auto, cpu, cuda, cuda:N, vulkan or cube-cpu";

#[derive(Subcommand)]
pub enum Command {
    /// Train a small model on built-in text for about a minute, and show a sample.
    Demo {
        /// Keep the checkpoint and metrics in this folder.
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        #[arg(long, default_value_t, help = DEVICES)]
        device: DeviceChoice,
    },
    /// Train a model, or resume the run that --out holds.
    #[command(
        after_help = "Example:\n  neox8 train configs/laptop.yml --data corpus.jsonl --tokenizer bytes --out runs/first"
    )]
    Train {
        #[command(flatten)]
        config: ConfigArgs,
        #[arg(long, default_value_t, help = DEVICES)]
        device: DeviceChoice,
    },
    /// Print one training sample as a JSON list of token ids.
    #[command(
        after_help = "Example:\n  neox8 samples configs/laptop.yml --data corpus.jsonl --tokenizer bytes --index 0"
    )]
    Samples {
        #[command(flatten)]
        config: ConfigArgs,
        /// The sample's place in the training order, from 0.
        #[arg(long, value_name = "K")]
        index: u64,
    },
    /// Tokenise text or JSON Lines into GPT-NeoX's .bin and .idx files.
    #[command(
        after_help = "Example:\n  neox8 preprocess --input corpus.jsonl --output-prefix data/corpus --tokenizer EleutherAI/pythia-14m --append-eod"
    )]
    Preprocess(PreprocessArgs),
}

#[derive(Args)]
#[command(group = ArgGroup::new("configs").required(true).multiple(true))]
pub struct ConfigArgs {
    /// GPT-NeoX config files, merged in order.
    #[arg(value_name = "CONFIG", group = "configs")]
    bare: Vec<PathBuf>,
    /// The same, after a flag; these come before the bare ones.
    #[arg(short = 'f', long = "file", value_name = "CONFIG", num_args = 1.., group = "configs")]
    flagged: Vec<PathBuf>,
    /// The folder that the config files are in.
    #[arg(short = 'd', long, alias = "conf_dir", value_name = "DIR")]
    conf_dir: Option<PathBuf>,
    /// Override a key, such as optimizer.params.lr=3e-4. Values are YAML. Repeatable.
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// A .bin/.idx prefix, or a file of text or JSON Lines, which is tokenised once and cached.
    #[arg(long, value_name = "PATH")]
    data: Option<PathBuf>,
    /// A Hugging Face model name, a tokenizer.json, or `bytes`.
    #[arg(long)]
    tokenizer: Option<String>,
    /// The run folder: checkpoints and metrics go here, and training resumes from here.
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl ConfigArgs {
    pub fn load(self) -> Result<Config, neox_config::Error> {
        let Self { bare, flagged, conf_dir, set, data, tokenizer, out } = self;
        Config::load(&Sources {
            files: [flagged, bare].concat(),
            conf_dir,
            set,
            data,
            tokenizer,
            out,
            from: None,
        })
    }
}
