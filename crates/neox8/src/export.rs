//! `neox8 export`: a folder that transformers loads.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use bytesize::ByteSize;
use clap::Args;
use neox_config::Parameter;
use neox_hf::{AdapterExport, Export};

use crate::config_args::typed_path;
use crate::model_args::{MODEL, Precision, Version};
use crate::model_card::model_card;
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
    /// Weights that are larger than this go to several files.
    #[arg(long, value_name = "SIZE", default_value = "5GB", value_parser = shard_size)]
    max_shard_size: u64,
    #[command(flatten)]
    version: Version,
}

pub fn run(args: ExportArgs) -> Result<(), Failure> {
    let pretrained = args.version.open(args.model.as_ref())?;
    let adapter = args.adapter.then(|| {
        let problem = format!("--adapter: {} is not from a LoRA run", pretrained.name());
        pretrained.frozen().ok_or(Failure::BadInput(problem))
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
    let (base, card) = (pretrained.base(), &model_card(&pretrained, adapter.is_some())?);
    let written = match adapter {
        Some(frozen) => {
            let export = AdapterExport { model, frozen, base: base.as_ref(), dtype, card };
            let whose = base.as_ref().map_or(String::new(), |base| format!(" for {base}"));
            export.write(&args.to, tensor).map(|()| format!("a LoRA adapter{whose}, in {dtype}"))
        }
        None => {
            let (vocab, shard_bytes) = (pretrained.vocab(), args.max_shard_size);
            let export = Export { model, vocab, tokenizer, dtype, shard_bytes, card };
            export
                .write(&args.to, tensor)
                .map(|class| format!("a {class} in {dtype}, with its tokenizer"))
        }
    };
    signals.pass_on();
    let what = written?;
    result(format_args!("{}: {what}", args.to.display()));
    Ok(())
}

fn shard_size(text: &str) -> Result<u64, String> {
    // `--max-shard-size 5` does not mean bytes.
    let size = text.parse::<ByteSize>().ok().filter(|size| *size >= ByteSize::kb(1));
    size.map(|size| size.as_u64())
        .ok_or_else(|| "expected a size with its unit, such as 2GB".into())
}
