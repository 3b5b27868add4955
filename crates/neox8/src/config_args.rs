//! The flags that make a config, and the kinds of value that several commands take.

use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use clap::builder::{PathBufValueParser, PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args};
use neox_config::{Base, Config, Sources, StepChoice, expand_home, recipe_names};
use neox_setup::MemoryLimit;

use crate::form_args::FormArgs;
use crate::output::Failure;

pub const STEP: &str = "The checkpoint of a run folder: that of a step, `best` for the lowest \
                        validation loss, or `last` [default: a fine-tune's best, or else the last]";

/// Reads a path in which the shell may have left a `~`, as it does in `--to=~/model`.
pub fn typed_path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| expand_home(&path))
}

/// The same for a path that clap has read already.
pub fn expanded(path: &Path) -> Result<PathBuf, Failure> {
    expand_home(path).map_err(|cause| Failure::BadInput(format!("{}: {cause}", path.display())))
}

pub fn non_negative(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (0.0..f64::INFINITY).contains(number));
    number.ok_or("expected a number of at least 0")
}

/// A value of `--memory`.
pub fn parse_limit(text: &str) -> Result<MemoryLimit, String> {
    match text.parse::<ByteSize>() {
        _ if text == "unlimited" => Ok(MemoryLimit::Unlimited),
        // `--memory 8` does not mean bytes.
        Ok(size) if size >= ByteSize::mib(1) => Ok(MemoryLimit::Bytes(size.as_u64())),
        _ => {
            Err("expected a size of 1MiB or more with its unit, such as 8GiB, or `unlimited`"
                .into())
        }
    }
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
    /// A built-in config, under any files and --set [default, with --from and no files: finetune, or
    /// dpo for preferences].
    #[arg(long, value_name = "NAME", group = "configs", value_parser = PossibleValuesParser::new(recipe_names()))]
    recipe: Option<String>,
    /// The folder that the config files are in.
    #[arg(short = 'd', long, alias = "conf_dir", value_name = "DIR")]
    conf_dir: Option<PathBuf>,
    /// Override a key, such as optimizer.params.lr=3e-4. Values are YAML. Repeatable.
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// A .bin/.idx prefix; or a file or folder of text, JSON, CSV or Parquet, which is tokenised
    /// once and cached; or `-` for standard input. Repeatable.
    #[arg(long, value_name = "PATH")]
    data: Vec<PathBuf>,
    /// Validation data, read as --data is. All of that is then trained on. Repeatable.
    #[arg(long, value_name = "PATH")]
    valid_data: Vec<PathBuf>,
    #[command(flatten)]
    form: FormArgs,
    /// A Hugging Face model name or folder, a tokenizer.json, a SentencePiece .model, a tiktoken
    /// encoding such as cl100k_base, or `bytes`.
    #[arg(long)]
    tokenizer: Option<String>,
    /// The run folder: checkpoints and metrics go here, and training resumes from here [default
    /// for `train`: a new one under runs/].
    #[arg(long, value_name = "DIR", value_parser = typed_path())]
    out: Option<PathBuf>,
    /// Fine-tune this model, which supplies the shape and the tokenizer: a run folder, one
    /// checkpoint, a Hugging Face folder or a name on the hub.
    #[arg(long, value_name = "MODEL", group = "configs")]
    from: Option<String>,
    /// The branch, tag or commit of a model on the hub [default: main].
    #[arg(long, requires = "from")]
    revision: Option<String>,
    #[arg(long, value_name = "N|best|last", requires = "from", help = STEP)]
    step: Option<StepChoice>,
}

impl ConfigArgs {
    pub fn load(self) -> Result<Config, neox_config::Error> {
        Config::load(&self.sources())
    }

    pub fn sources(self) -> Sources {
        Sources {
            recipe: self.recipe,
            files: [self.flagged, self.bare].concat(),
            conf_dir: self.conf_dir,
            set: self.set,
            data: self.data,
            valid_data: self.valid_data,
            fields: self.form.fields,
            prompt_template: self.form.prompt_template,
            chat_template: self.form.chat_template,
            tokenizer: self.tokenizer,
            out: self.out,
            from: self.from.map(|name| Base { name, revision: self.revision, step: self.step }),
        }
    }
}
