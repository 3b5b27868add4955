//! `neox8 eval`: loss, perplexity and bits per byte, and exact match on request.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use indicatif::{ProgressBar, ProgressIterator, ProgressStyle};
use neox_data::{Inputs, Split};
use neox_infer::{Score, Tally};
use neox_store::Pretrained;
use serde_json::json;

use crate::config_args::typed_path;
use crate::exact_match::{self, ExactMatchArgs};
use crate::form_args::FormArgs;
use crate::model_args::{MODEL, Placement, Version};
use crate::output::{Failure, note, result};

/// Some models take 131,072 tokens, and a window of that many needs gigabytes and hours.
const LONGEST_DEFAULT: usize = 8192;

#[derive(Args)]
pub struct EvalArgs {
    #[arg(help = MODEL)]
    model: String,
    /// A .bin/.idx prefix, or a file or folder of text, JSON, CSV or Parquet, or `-`. Repeatable.
    #[arg(long, required = true, value_name = "PATH", value_parser = typed_path())]
    data: Vec<PathBuf>,
    #[command(flatten)]
    form: FormArgs,
    /// The prefix of the labels of a .bin/.idx pair, which choose the tokens that count.
    #[arg(long, value_name = "PREFIX", value_parser = typed_path())]
    labels: Option<PathBuf>,
    /// The tokens that each window of plain text predicts [default: as in the run's training, or
    /// as many as the model takes]. A prompt and its completion are scored whole.
    #[arg(long, value_name = "N")]
    seq_length: Option<NonZeroUsize>,
    /// Cut examples that are longer than the model takes, in place of refusing them.
    #[arg(long)]
    allow_chopped: bool,
    /// Stop after this many windows or examples.
    #[arg(long, value_name = "K")]
    max_samples: Option<NonZeroUsize>,
    #[command(flatten)]
    answers: ExactMatchArgs,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    placement: Placement,
    #[command(flatten)]
    version: Version,
}

pub fn run(args: EvalArgs) -> Result<(), Failure> {
    crate::devices::check(args.placement.device)?;
    let pretrained = args.version.open(args.model.as_ref())?;
    let seq_length = seq_length(args.seq_length, &pretrained)?;
    let tokenizer = pretrained.tokenizer()?;
    let fields = args.form.fields(pretrained.prompt_form(&tokenizer), &tokenizer)?;
    let inputs = Inputs::list(&args.data, &fields)?;
    let wanted = args.max_samples.map_or(usize::MAX, NonZeroUsize::get);
    let exam = args.answers.exam((&inputs, &args.data), (&fields.form, &tokenizer), wanted)?;
    let mut corpus =
        inputs.own_labels(args.labels.is_none()).load(Split::Test, &tokenizer, None)?;
    if let Some(labels) = &args.labels {
        corpus = corpus.with_labels(labels)?;
    }
    let (vocab, most) = (tokenizer.vocab_size(), pretrained.model().max_positions);
    let (samples, what): (Box<dyn ExactSizeIterator<Item = _>>, _) = if corpus.has_labels() {
        let examples = 0..corpus.documents().min(wanted);
        match corpus.check_fit(examples.clone(), most) {
            Ok(()) => {}
            Err(error) if args.allow_chopped => note(format_args!("{error}; they are cut")),
            Err(error) => {
                return Err(Failure::BadInput(format!(
                    "--data: {error}, which is more than the model takes; shorten them, or have \
                     them cut with --allow-chopped"
                )));
            }
        }
        if corpus.has_preferences() {
            let (model, bar) = (args.placement.load(&pretrained)?, progress_bar(examples.len()));
            let pairs = corpus.preferences(examples, most, vocab).progress_with(bar);
            return crate::eval_preferences::run(model, pairs, args.json);
        }
        let what = format!("examples: {}, each alone; only completions count", examples.len());
        (Box::new(corpus.examples(examples, most, vocab)), what)
    } else {
        let windows = corpus.windows(seq_length, vocab)?.take(wanted);
        let what = format!("windows: {} of up to {seq_length} tokens", windows.len());
        (Box::new(windows), what)
    };

    let (model, device) = args.placement.load(&pretrained)?;
    note(what);
    let bar = progress_bar(samples.len());
    let score = neox_infer::evaluate(&model, &tokenizer, samples.progress_with(bar), &device);
    let score = score.map_err(|error| match error {
        neox_infer::Error::NothingToScore => Failure::BadInput(format!("--data: {error}")),
        other => other.into(),
    })?;
    let tally = exam.map(|exam| exam.give(&model, &tokenizer, progress_bar)).transpose()?;
    result(if args.json { as_json(score, tally, seq_length) } else { as_text(score, tally) });
    Ok(())
}

fn seq_length(given: Option<NonZeroUsize>, pretrained: &Pretrained) -> Result<usize, Failure> {
    let most = pretrained.model().max_positions;
    match given
        .map(NonZeroUsize::get)
        .or(pretrained.seq_length())
        .unwrap_or(most.min(LONGEST_DEFAULT))
    {
        length if length <= most => Ok(length),
        length => Err(Failure::BadInput(format!(
            "--seq-length: {length} is more than the {most} positions that the model takes"
        ))),
    }
}

fn progress_bar(samples: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} samples, {eta} left");
    ProgressBar::new(samples as u64).with_style(style.expect("the template is well formed"))
}

fn as_json(score: Score, tally: Option<Tally>, seq_length: usize) -> String {
    let mut object = json!({
        "loss": score.loss(),
        "perplexity": score.perplexity(),
        "bits_per_byte": score.bits_per_byte(),
        "tokens": score.tokens,
        "bytes": score.bytes,
        "seq_length": seq_length,
    });
    for (name, figure) in tally.into_iter().flat_map(exact_match::as_json) {
        object[name] = figure;
    }
    object.to_string()
}

fn as_text(score: Score, tally: Option<Tally>) -> String {
    let matches = tally.map_or(String::new(), |tally| format!("\n{}", exact_match::as_text(tally)));
    let bits = score.bits_per_byte().map_or("none".to_owned(), |bits| format!("{bits:.5}"));
    let (loss, perplexity, tokens) = (score.loss(), score.perplexity(), score.tokens);
    format!(
        "loss           {loss:.5}\n\
         perplexity     {perplexity:.3}\n\
         bits per byte  {bits}\n\
         tokens         {tokens}{matches}"
    )
}
