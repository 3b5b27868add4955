//! `neox8 preprocess`, which also takes the flags of upstream's `preprocess_data.py`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use neox_config::Tokenizer;
use neox_data::{Fields, Names, Preprocess, PromptForm, Written};

use crate::config_args::expanded;
use crate::form_args::FormArgs;
use crate::output::{Failure, note, result};

#[derive(Args)]
#[command(group = ArgGroup::new("which_tokenizer").required(true))]
pub struct PreprocessArgs {
    /// Files or folders of text, JSON, CSV or Parquet, separated by spaces or commas, or `-` for
    /// standard input. All but Parquet may be compressed with gzip or Zstandard.
    #[arg(long, required = true, value_name = "PATHS", num_args = 1..)]
    input: Vec<PathBuf>,
    /// Output goes to PREFIX_text_document.bin and .idx, and any labels to PREFIX_label_document.
    /// The held-out splits of a folder go to PREFIX_validation_... and PREFIX_test_...
    #[arg(long, value_name = "PREFIX")]
    output_prefix: PathBuf,
    /// A Hugging Face model name or folder, a tokenizer.json, a SentencePiece .model, a tiktoken
    /// encoding such as cl100k_base, or `bytes`.
    #[arg(long, group = "which_tokenizer")]
    tokenizer: Option<String>,
    /// End each document with the end-of-document token.
    #[arg(long)]
    append_eod: bool,
    #[command(flatten)]
    form: FormArgs,
    /// Replace a pair that was made from other input, or with other settings.
    #[arg(long)]
    overwrite: bool,
    /// Threads to use [default: all cores].
    #[arg(long, value_name = "N")]
    workers: Option<NonZeroUsize>,

    /// GPT2BPETokenizer, HFTokenizer, HFGPT2Tokenizer, SPMTokenizer, TiktokenTokenizer or
    /// CharLevelTokenizer.
    #[arg(long, value_name = "TYPE", group = "which_tokenizer", help_heading = UPSTREAM)]
    tokenizer_type: Option<String>,
    /// GPT-2's vocab.json, a tokenizer.json, a SentencePiece .model, or a tiktoken encoding's name.
    #[arg(long, value_name = "FILE", conflicts_with = "tokenizer", help_heading = UPSTREAM)]
    vocab_file: Option<PathBuf>,
    /// GPT-2's merges.txt.
    #[arg(long, value_name = "FILE", conflicts_with = "tokenizer", help_heading = UPSTREAM)]
    merge_file: Option<PathBuf>,
    /// Fields that each get a pair of files of their own, PREFIX_KEY_document.
    #[arg(long, value_name = "KEY", num_args = 1.., conflicts_with = "fields", help_heading = UPSTREAM)]
    jsonl_keys: Vec<String>,
    /// The only format that neox8 writes.
    #[arg(long, value_parser = ["mmap"], help_heading = UPSTREAM)]
    dataset_impl: Option<String>,
    /// Has no effect: the progress bar counts bytes.
    #[arg(long, value_name = "N", help_heading = UPSTREAM)]
    num_docs: Option<u64>,
    /// Has no effect.
    #[arg(long, value_name = "N", help_heading = UPSTREAM)]
    log_interval: Option<u64>,
    #[arg(long, hide = true)]
    ftfy: bool,
}

const UPSTREAM: &str = "GPT-NeoX's flags";

pub fn run(args: PreprocessArgs) -> Result<(), Failure> {
    if args.ftfy {
        return Err(Failure::BadInput(
            "--ftfy is not supported: run ftfy over the text first".to_owned(),
        ));
    }
    let source = match (args.tokenizer, args.tokenizer_type) {
        (Some(name), _) => Tokenizer::from_arg(&name),
        (None, kind) => {
            let [vocab, merges] = [args.vocab_file, args.merge_file]
                .map(|file| file.as_deref().map(expanded).transpose());
            Tokenizer::from_upstream(&kind.unwrap_or_default(), vocab?, merges?)?
        }
    };
    let inputs = args.input.iter().flat_map(|list| paths_in(list)).map(expanded);
    let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
    let output_prefix = expanded(&args.output_prefix)?;
    let tokenizer = neox_store::open_tokenizer(&source)?;
    let fields =
        args.form.fields(PromptForm::of_export(&tokenizer).inherited(&tokenizer), &tokenizer)?;
    let by_key = |key| Fields { names: Names::Text(key), ..fields.clone() };
    let mut selections: Vec<_> = args.jsonl_keys.into_iter().map(by_key).collect();
    if selections.is_empty() {
        selections.push(fields);
    }
    for fields in selections {
        let job = Preprocess {
            inputs: inputs.clone(),
            output_prefix: output_prefix.clone(),
            fields,
            append_eod: args.append_eod,
            workers: args.workers.map(NonZeroUsize::get),
            overwrite: args.overwrite,
        };
        report(&job.run(&tokenizer)?);
    }
    Ok(())
}

fn report(written: &Written) {
    let Written { prefix, labels, documents, tokens, skipped, held_out } = written;
    if *skipped > 0 {
        note(format_args!("skipped {}", neox_data::counted(*skipped, "empty document")));
    }
    let noun = if *documents == 1 { "document" } else { "documents" };
    result(format_args!("{}: {tokens} tokens in {documents} {noun}", prefix.display()));
    if let Some(labels) = labels {
        result(format_args!("{}: labels that mask the prompts", labels.display()));
    }
    held_out.iter().for_each(report);
}

/// The paths between commas, as upstream lists them, unless the commas are part of a name.
fn paths_in(list: &Path) -> Vec<&Path> {
    match list.to_str() {
        Some(text) if !list.exists() => text.split(',').map(Path::new).collect(),
        _ => vec![list],
    }
}
