//! `neox8 eval`: loss, perplexity and bits per byte.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use indicatif::{ProgressBar, ProgressIterator, ProgressStyle};
use neox_data::{Corpus, Fields};
use neox_infer::Score;
use neox_train::Pretrained;
use serde_json::json;

use crate::args::typed_path;
use crate::model_args::{MODEL, Placement, Version};
use crate::output::{Failure, note, result};

#[derive(Args)]
pub struct EvalArgs {
    #[arg(help = MODEL)]
    model: String,
    /// A .bin/.idx prefix, or a file or folder of text, JSON Lines or Parquet. Repeatable.
    #[arg(long, required = true, value_name = "PATH", value_parser = typed_path())]
    data: Vec<PathBuf>,
    /// The field that holds the text, or those of a prompt and its completion.
    #[arg(long, alias = "field", value_name = "NAME[,NAME]")]
    fields: Option<Fields>,
    /// The prefix of the labels of a .bin/.idx pair, which choose the tokens that count.
    #[arg(long, value_name = "PREFIX", value_parser = typed_path())]
    labels: Option<PathBuf>,
    /// The tokens that each window predicts [default: as many as the model takes].
    #[arg(long, value_name = "N")]
    seq_length: Option<NonZeroUsize>,
    /// Stop after this many windows.
    #[arg(long, value_name = "K")]
    max_samples: Option<NonZeroUsize>,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    placement: Placement,
    #[command(flatten)]
    version: Version,
}

pub fn run(args: EvalArgs) -> Result<(), Failure> {
    let pretrained = args.version.open(args.model)?;
    let seq_length = seq_length(args.seq_length, &pretrained)?;
    let tokenizer = pretrained.tokenizer()?;
    let mut corpus = Corpus::load(&args.data, &args.fields.unwrap_or_default(), &tokenizer, None)?;
    if let Some(labels) = &args.labels {
        corpus = corpus.with_labels(labels)?;
    }
    if let Some(trained) = pretrained.seq_length().filter(|&trained| trained < seq_length) {
        note(format_args!(
            "this run trained on {trained} tokens at a time; --seq-length sets the windows' length"
        ));
    }
    let windows = corpus.windows(seq_length, tokenizer.vocab_size())?;
    let windows = windows.take(args.max_samples.map_or(usize::MAX, NonZeroUsize::get));

    let (model, device) = args.placement.load(&pretrained)?;
    let counted = if corpus.has_labels() { "; only completions count" } else { "" };
    note(format_args!("windows: {} of up to {seq_length} tokens{counted}", windows.len()));
    let bar = progress_bar(windows.len());
    let score = neox_infer::evaluate(&model, &tokenizer, windows.progress_with(bar), &device);
    let score = score.map_err(|error| match error {
        neox_infer::Error::NothingToScore => Failure::BadInput(format!("--data: {error}")),
        other => other.into(),
    })?;
    result(if args.json { as_json(score, seq_length) } else { as_text(score) });
    Ok(())
}

fn seq_length(given: Option<NonZeroUsize>, pretrained: &Pretrained) -> Result<usize, Failure> {
    let most = pretrained.model().max_positions;
    match given.map_or(most, NonZeroUsize::get) {
        length if length <= most => Ok(length),
        length => Err(Failure::BadInput(format!(
            "--seq-length: {length} is more than the {most} positions that the model takes"
        ))),
    }
}

fn progress_bar(windows: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} windows, {eta} left");
    ProgressBar::new(windows as u64).with_style(style.expect("the template is well formed"))
}

fn as_json(score: Score, seq_length: usize) -> String {
    let object = json!({
        "loss": score.loss(),
        "perplexity": score.perplexity(),
        "bits_per_byte": score.bits_per_byte(),
        "tokens": score.tokens,
        "bytes": score.bytes,
        "seq_length": seq_length,
    });
    object.to_string()
}

fn as_text(score: Score) -> String {
    let bits = score.bits_per_byte().map_or("none".to_owned(), |bits| format!("{bits:.5}"));
    let (loss, perplexity, tokens) = (score.loss(), score.perplexity(), score.tokens);
    format!(
        "loss           {loss:.5}\n\
         perplexity     {perplexity:.3}\n\
         bits per byte  {bits}\n\
         tokens         {tokens}"
    )
}
