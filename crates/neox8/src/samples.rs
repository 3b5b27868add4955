//! `neox8 samples`: what the model is given.

use neox_data::{Sample, Tokenizer};
use neox_setup::TrainingSample;

use crate::config_args::ConfigArgs;
use crate::output::{Failure, note, result};

/// Brackets that texts seldom have.
const MARKS: [&str; 2] = ["⟦", "⟧"];

#[derive(clap::Args)]
pub struct SamplesArgs {
    #[command(flatten)]
    config: ConfigArgs,
    /// The sample's place in the training order, from 0.
    #[arg(long, value_name = "N", default_value_t = 0)]
    index: u64,
    /// Print its text, with the parts that the loss counts between ⟦ and ⟧.
    #[arg(long)]
    text: bool,
}

pub fn run(args: SamplesArgs) -> Result<(), Failure> {
    let TrainingSample { sequences, seq_length, tokenizer } =
        neox_setup::training_sample(&args.config.load()?, args.index)?;
    let sides: &[_] = if sequences.len() == 2 { &["chosen", "rejected"] } else { &[] };
    for (place, mut sample) in sequences.into_iter().enumerate() {
        if !args.text {
            sample.pad(seq_length);
            result(serde_json::json!(sample.tokens));
            continue;
        }
        let starts = (0..sample.tokens.len()).filter(|&at| sample.positions[at] == 0);
        let bounds: Vec<_> = starts.chain([sample.tokens.len()]).collect();
        for (number, example) in (1..).zip(bounds.windows(2)) {
            let (text, counted) = marked(&sample, example[0]..example[1], &tokenizer)?;
            let name = match sides.get(place) {
                Some(side) => side.to_string(),
                None => format!("example {number} of {}", bounds.len() - 1),
            };
            note(format_args!("{name}: {counted} of {} tokens count", example[1] - example[0]));
            result(text);
        }
    }
    Ok(())
}

/// The text of some tokens of `sample`, and how many of them count.
fn marked(
    sample: &Sample,
    tokens: std::ops::Range<usize>,
    tokenizer: &Tokenizer,
) -> Result<(String, usize), Failure> {
    let counts = |at: usize| at > tokens.start && at < tokens.end && sample.counted[at - 1];
    let (mut text, mut shown) = (String::new(), 0);
    for at in (tokens.start + 1..=tokens.end)
        .filter(|&at| counts(at) != counts(at - 1) || at == tokens.end)
    {
        // From the start each time, since a decoder treats its first token apart.
        let so_far = tokenizer.decode(&sample.tokens[tokens.start..at])?;
        let so_far = if at < tokens.end { so_far.trim_end_matches('\u{fffd}') } else { &so_far };
        text += so_far.get(shown..).unwrap_or_default();
        shown = so_far.len();
        if counts(at) != counts(at - 1) {
            text += MARKS[usize::from(!counts(at))];
        }
    }
    Ok((text, tokens.clone().filter(|&at| counts(at)).count()))
}
