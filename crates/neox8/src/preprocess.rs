//! `neox8 preprocess`, which also takes the flags of upstream's `preprocess_data.py`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{ArgGroup, Args};
use neox_config::Tokenizer;
use neox_data::Preprocess;

use crate::output::{Failure, note, result};

#[derive(Args)]
#[command(group = ArgGroup::new("which_tokenizer").required(true))]
pub struct PreprocessArgs {
    /// Files of text or JSON Lines, separated by commas.
    #[arg(long, required = true, value_name = "FILES", value_delimiter = ',')]
    input: Vec<PathBuf>,
    /// Output goes to PREFIX_text_document.bin and .idx.
    #[arg(long, value_name = "PREFIX")]
    output_prefix: PathBuf,
    /// A Hugging Face model name, a tokenizer.json, or `bytes`.
    #[arg(long, group = "which_tokenizer")]
    tokenizer: Option<String>,
    /// End each document with the end-of-document token.
    #[arg(long)]
    append_eod: bool,
    /// The JSON fields to tokenise; each gets its own pair of files.
    #[arg(long, value_name = "KEY", num_args = 1.., default_value = "text")]
    jsonl_keys: Vec<String>,
    /// Threads to use [default: all cores].
    #[arg(long, value_name = "N")]
    workers: Option<NonZeroUsize>,

    /// GPT2BPETokenizer, HFTokenizer, HFGPT2Tokenizer or CharLevelTokenizer.
    #[arg(long, value_name = "TYPE", group = "which_tokenizer", help_heading = UPSTREAM)]
    tokenizer_type: Option<String>,
    /// GPT-2's vocab.json, or a tokenizer.json.
    #[arg(long, value_name = "FILE", conflicts_with = "tokenizer", help_heading = UPSTREAM)]
    vocab_file: Option<PathBuf>,
    /// GPT-2's merges.txt.
    #[arg(long, value_name = "FILE", conflicts_with = "tokenizer", help_heading = UPSTREAM)]
    merge_file: Option<PathBuf>,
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
            Tokenizer::from_upstream(&kind.unwrap_or_default(), args.vocab_file, args.merge_file)?
        }
    };
    let job = Preprocess {
        inputs: args.input,
        output_prefix: args.output_prefix,
        keys: args.jsonl_keys,
        append_eod: args.append_eod,
        workers: args.workers.map(NonZeroUsize::get),
    };
    for written in job.run(&neox_train::open_tokenizer(&source)?)? {
        if written.skipped > 0 {
            note(format_args!("skipped {} empty documents", written.skipped));
        }
        result(format_args!(
            "{}: {} tokens in {} documents",
            written.prefix.display(),
            written.tokens,
            written.documents
        ));
    }
    Ok(())
}
