//! `neox8 export`: a folder that transformers loads, or a file that llama.cpp does.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use bytesize::ByteSize;
use clap::Args;
use clap::builder::TypedValueParser;
use neox_config::Parameter;
use neox_data::Prompter;
use neox_hf::{AdapterExport, Dtype, Export, GgmlType, GgufExport, GgufSummary};

use crate::config_args::typed_path;
use crate::model_args::{MODEL, Version, precisions};
use crate::model_card::model_card;
use crate::output::{Failure, note, result};
use crate::signals::Signals;

const SHARD_BYTES: u64 = 5_000_000_000;

#[derive(Args)]
pub struct ExportArgs {
    #[arg(help = MODEL)]
    model: String,
    /// The folder to write, which must be new or empty; or a new file whose name ends in .gguf.
    #[arg(long, value_name = "DIR|F.gguf", value_parser = typed_path())]
    to: PathBuf,
    /// The type to write the weights in; q8_0 and q4_0 are for GGUF [default: fp16 for GGUF, or else
    /// the one that they are stored in].
    #[arg(long, value_name = "P", ignore_case = true, value_parser = ggml_types())]
    precision: Option<GgmlType>,
    /// For a LoRA run: write only the adapters, for peft, and not the model with them merged in.
    #[arg(long)]
    adapter: bool,
    /// Weights that are larger than this go to several files [default: 5GB].
    #[arg(long, value_name = "SIZE", value_parser = shard_size)]
    max_shard_size: Option<u64>,
    #[command(flatten)]
    version: Version,
}

impl ExportArgs {
    /// The type of the GGUF file, if `--to` names one. Flags that do not suit the target are refused.
    fn ggml_type(&self) -> Result<Option<GgmlType>, Failure> {
        let is_gguf = self.to.to_string_lossy().to_ascii_lowercase().ends_with(".gguf");
        let ggml_type = self.precision.unwrap_or(GgmlType::F16);
        let problem = match is_gguf {
            true if self.adapter => {
                "--adapter writes a folder for peft; leave it out to merge the adapters into a GGUF file"
            }
            true if self.max_shard_size.is_some() => {
                "--max-shard-size is for a folder; a GGUF export is one file"
            }
            false if ggml_type.dtype().is_none() => {
                "--precision: q8_0 and q4_0 are GGUF's types; give --to a name that ends in .gguf"
            }
            _ => return Ok(is_gguf.then_some(ggml_type)),
        };
        Err(Failure::BadInput(problem.to_owned()))
    }
}

pub fn run(args: ExportArgs) -> Result<(), Failure> {
    let gguf = args.ggml_type()?;
    let pretrained = args.version.open(args.model.as_ref())?;
    let adapter = args.adapter.then(|| {
        let problem = format!("--adapter: {} is not from a LoRA run", pretrained.name());
        pretrained.frozen().ok_or(Failure::BadInput(problem))
    });
    let adapter = adapter.transpose()?;
    // These may download, which a signal should end at once.
    let (stored, own) = (pretrained.dtype()?, pretrained.tokenizer()?);
    let form = pretrained.checkpoint().and_then(|it| it.description().prompt_form.clone());
    let in_form = Prompter::new(&own, &form.unwrap_or_default()).tokenizer_for_export()?;
    let tokenizer = in_form.as_ref().unwrap_or(&own);
    if let Some(template) = pretrained.prompt_form(&own).prompt_template {
        note(format_args!("other programs must build each prompt as in training: {template:?}"));
    }
    let asked = gguf.or(args.precision);
    // GGUF's blocks are quantised from FP32.
    let dtype = asked.map_or(stored, |asked| asked.dtype().unwrap_or(Dtype::F32));
    let (model, vocab) = (pretrained.model(), pretrained.vocab());

    // From here a signal fails the export, so that its draft is removed.
    let signals = Signals::catch(false)
        .map_err(|error| Failure::Run(format!("cannot catch signals: {error}")))?;
    let tensor = |parameter: &Parameter| match signals.stop.load(Relaxed) {
        true => Err(Failure::Run("the export was stopped".to_owned())),
        false => Ok(pretrained.tensor(parameter, dtype)?),
    };
    let (base, card) = (pretrained.base(), &model_card(&pretrained, adapter.is_some())?);
    let written = match (gguf, adapter) {
        (Some(ggml_type), _) => {
            let export = GgufExport { model, vocab, tokenizer, ggml_type };
            export.write(&args.to, tensor).map(|GgufSummary { architecture, notes }| {
                notes.iter().for_each(note);
                format!("llama.cpp's {architecture} in {ggml_type}, with its tokenizer")
            })
        }
        (None, Some(frozen)) => {
            let export = AdapterExport {
                model,
                frozen,
                base: base.as_ref(),
                tokenizer: in_form.as_ref(),
                dtype,
                card,
            };
            let whose = base.as_ref().map_or(String::new(), |base| format!(" for {base}"));
            export.write(&args.to, tensor).map(|()| format!("a LoRA adapter{whose}, in {dtype}"))
        }
        (None, None) => {
            let shard_bytes = args.max_shard_size.unwrap_or(SHARD_BYTES);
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

fn ggml_types() -> impl TypedValueParser<Value = GgmlType> {
    use GgmlType::{BF16, F16, F32, Q4_0, Q8_0};
    precisions([F32, F16, BF16], &[("q8_0", Q8_0), ("q4_0", Q4_0)])
}

fn shard_size(text: &str) -> Result<u64, String> {
    // `--max-shard-size 5` does not mean bytes.
    let size = text.parse::<ByteSize>().ok().filter(|size| *size >= ByteSize::kb(1));
    size.map(|size| size.as_u64())
        .ok_or_else(|| "expected a size with its unit, such as 2GB".into())
}
