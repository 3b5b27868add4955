//! `neox8 export`: a folder that transformers loads.

use std::path::PathBuf;

use clap::Args;
use neox_hf::{AdapterExport, Export};
use neox_model::LORA_SUFFIXES;

use crate::args::typed_path;
use crate::model_args::{MODEL, Precision, Version};
use crate::output::{Failure, result};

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
    let pretrained = args.version.open(args.model)?;
    let dtype = args.precision.map_or_else(|| pretrained.dtype(), |given| Ok(given.into()))?;
    if args.adapter {
        let (lora, base) = pretrained.lora().ok_or_else(|| {
            Failure::BadInput(format!("--adapter: {} is not from a LoRA run", pretrained.name()))
        })?;
        let export = AdapterExport { model: pretrained.model(), lora, base, dtype };
        export.write(&args.to, |layer, matrix, shape| {
            let name = format!("{layer}{}", LORA_SUFFIXES[matrix]);
            pretrained.tensor(&name, shape).map_err(Failure::from)
        })?;
        let base = base.map_or(String::new(), |base| format!(" for {base}"));
        result(format_args!("{}: a LoRA adapter{base}, in {dtype}", args.to.display()));
        return Ok(());
    }
    let tokenizer = &pretrained.tokenizer()?;
    let export = Export { model: pretrained.model(), vocab: pretrained.vocab(), tokenizer, dtype };
    export.write(&args.to, |name, shape| pretrained.tensor(name, shape).map_err(Failure::from))?;
    result(format_args!(
        "{}: a GPTNeoXForCausalLM in {dtype}, with its tokenizer",
        args.to.display()
    ));
    Ok(())
}
