//! `neox8 samples`: what the model is given.

use neox_setup::TrainingSample;

use crate::config_args::ConfigArgs;
use crate::output::{Failure, note, result};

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
    let names = if sequences.len() == 2 { &["chosen", "rejected"][..] } else { &["this sample"] };
    for (name, mut sample) in names.iter().zip(sequences) {
        if args.text {
            let counted = sample.counted.iter().filter(|&&counts| counts).count();
            note(format_args!("{name}: {counted} of {} tokens count", sample.tokens.len()));
            sample.marked(&tokenizer)?.iter().for_each(result);
        } else {
            sample.pad(seq_length);
            result(serde_json::json!(sample.tokens));
        }
    }
    Ok(())
}
