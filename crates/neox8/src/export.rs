//! `neox8 export`: a folder that transformers loads.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use clap::Args;
use neox_config::Parameter;
use neox_hf::{AdapterExport, Export};

use crate::config_args::typed_path;
use crate::model_args::{MODEL, Precision, Version};
use crate::output::{Failure, result};
use crate::signals::Signals;

#[derive(Args)]
pub struct ExportArgs {
    #[arg(help = MODEL)]
    model: String,
    /// The folder to write; it must be new or empty.
    #[arg(long, value_name = "DIR", value_parser = typed_path())]
    to: PathBuf,
    /// The type to write the weights in [default: the one that they are stored in].
    #[arg(long, value_name = "P", ignore_case = true)]
    precision: Option<Precision>,
    /// For a LoRA run: write only the adapters, for peft, and not the model with them merged in.
    #[arg(long)]
    adapter: bool,
    #[command(flatten)]
    version: Version,
}

pub fn run(args: ExportArgs) -> Result<(), Failure> {
    let pretrained = args.version.open(args.model.as_ref())?;
    let adapter = args.adapter.then(|| {
        let problem = format!("--adapter: {} is not from a LoRA run", pretrained.name());
        pretrained.lora().ok_or(Failure::BadInput(problem))
    });
    let adapter = adapter.transpose()?;
    // These may download, which a signal should end at once.
    let (stored, tokenizer) = (pretrained.dtype()?, &pretrained.tokenizer()?);
    let (model, dtype) = (pretrained.model(), args.precision.map_or(stored, Into::into));

    // From here a signal fails the export, so that its draft is removed.
    let signals = Signals::catch(false)
        .map_err(|error| Failure::Run(format!("cannot catch signals: {error}")))?;
    let tensor = |parameter: &Parameter| match signals.stop.load(Relaxed) {
        true => Err(Failure::Run("the export was stopped".to_owned())),
        false => Ok(pretrained.tensor(parameter)?),
    };
    let written = match &adapter {
        Some((lora, base)) => {
            AdapterExport { model, lora, base: base.as_ref(), dtype }.write(&args.to, tensor)
        }
        None => {
            Export { model, vocab: pretrained.vocab(), tokenizer, dtype }.write(&args.to, tensor)
        }
    };
    signals.pass_on();
    written?;

    let what = match adapter {
        Some((_, Some(base))) => format!("a LoRA adapter for {base}, in {dtype}"),
        Some((_, None)) => format!("a LoRA adapter, in {dtype}"),
        None => format!("a GPTNeoXForCausalLM in {dtype}, with its tokenizer"),
    };
    result(format_args!("{}: {what}", args.to.display()));
    Ok(())
}
