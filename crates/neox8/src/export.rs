//! `neox8 export`: a folder that transformers loads.

use std::path::PathBuf;

use clap::Args;
use neox_hf::Export;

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
    #[command(flatten)]
    version: Version,
}

pub fn run(args: ExportArgs) -> Result<(), Failure> {
    let pretrained = args.version.open(args.model)?;
    let tokenizer = &pretrained.tokenizer()?;
    let dtype = args.precision.map_or_else(|| pretrained.dtype(), |given| Ok(given.into()))?;
    let export = Export { model: pretrained.model(), vocab: pretrained.vocab(), tokenizer, dtype };
    export.write(&args.to, |name, shape| pretrained.tensor(name, shape).map_err(Failure::from))?;
    result(format_args!(
        "{}: a GPTNeoXForCausalLM in {dtype}, with its tokenizer",
        args.to.display()
    ));
    Ok(())
}
