//! The `seq_length` at which a run's examples are whole.

use std::ops::Range;

use neox_config::{Config, Run, Survey};
use neox_data::Corpus;

use super::order::packing;
use super::parts::Part;
use crate::Error;

/// A length that follows the data is a multiple of this.
const LENGTH_STEP: usize = 64;

/// What `parts` ask of the length of a sample. With `must_go_on`, examples that do not fit are no
/// error: the samples grow as far as the model allows, and what is longer still is cut.
pub(super) fn fit_examples(
    config: &Config,
    run: &Run,
    parts: &[&Part],
    must_go_on: bool,
) -> Result<Survey, Error> {
    let all = parts.iter().flat_map(|part| part.ranges());
    let examples = joined(all.filter(|(corpus, _)| packing(run).makes_examples(corpus)));
    let lengths = examples.iter().map(|(corpus, range)| corpus.whole_length(range.clone()));
    let Some(needed) = lengths.max() else { return Ok(Survey::default()) };

    let (given, most) = (run.batch.seq_length, run.model.max_positions);
    let is_fate_named = run.data.allow_chopped.is_some();
    let fitted = needed.next_multiple_of(LENGTH_STEP).min(most);
    let seq_length = match config.is_set("seq_length") {
        false => fitted.max(Run::SHORT_SEQ_LENGTH.min(most)),
        true if must_go_on && !is_fate_named && needed > given => fitted,
        true => given,
    };
    if !is_fate_named && !must_go_on {
        for (corpus, range) in examples {
            corpus.check_fit(range, seq_length).map_err(|error| {
                let remedy = match needed <= most {
                    true => format!("train on all of them whole with --set seq_length={needed}"),
                    false => format!("the model takes at most {most}, so shorten them"),
                };
                let problem = format!(
                    "{error}; {remedy}, or have them cut with --set allow_chopped=true, or left \
                     out with --set allow_chopped=false"
                );
                Error::input(config.origin("seq_length"), problem)
            })?;
        }
    }
    let must_chop = must_go_on && needed > seq_length;
    Ok(Survey { seq_length: Some(seq_length), must_chop, ..Survey::default() })
}

/// Makes one range of the parts of a split, so that a message counts all of a file's examples.
fn joined<'a>(
    ranges: impl Iterator<Item = (&'a Corpus, Range<usize>)>,
) -> Vec<(&'a Corpus, Range<usize>)> {
    let mut all: Vec<(&Corpus, Range<usize>)> = Vec::new();
    for (corpus, range) in ranges {
        match all.last_mut() {
            Some((last, earlier)) if std::ptr::eq(*last, corpus) && earlier.end == range.start => {
                earlier.end = range.end;
            }
            _ => all.push((corpus, range)),
        }
    }
    all
}
