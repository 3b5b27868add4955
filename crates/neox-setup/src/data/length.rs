//! The `seq_length` at which a run's examples are whole.

use std::ops::Range;

use neox_config::{Run, Survey};
use neox_data::Corpus;
use neox_store::Error;

use super::order::packing;
use super::parts::Part;
use crate::Setup;

/// A length that follows the data is a multiple of this.
const LENGTH_STEP: usize = 64;

/// The length of a sample, which `parts` decide unless the config does. The first is training's.
///
/// A migrated run must go on, so there no example is an error: the samples grow as far as the model
/// allows, and what is longer still is cut.
pub(super) fn fit_examples(setup: &Setup, parts: &[&Part]) -> Result<Survey, Error> {
    let Setup { config, run, resume, migrated, .. } = setup;
    let Some(needed) = needed_length(run, parts) else { return Ok(Survey::default()) };
    let (given, most) = (run.batch.seq_length, run.model.max_positions);
    let idle = migrated.and_then(|migrated| migrated.idle_allow_chopped);
    let allow_chopped = run.data.allow_chopped.filter(|&asked| Some(asked) != idle);
    let may_grow = migrated.is_some() && allow_chopped.is_none();

    // The length decides the order and the steps of an epoch, so held-out data must not move it.
    let of_training = needed_length(run, &parts[..1]).unwrap_or(0).min(most);
    let so_far = resume.as_ref().map(|checkpoint| checkpoint.description().batch.seq_length);
    let kept = so_far.filter(|&length| length >= of_training || allow_chopped.is_some());
    let seq_length = match config.is_set("seq_length") {
        false => kept.unwrap_or(fitted(run, needed).max(Run::SHORT_SEQ_LENGTH.min(most))),
        true if may_grow && of_training > given => fitted(run, of_training),
        true => given,
    };
    if allow_chopped.is_none() && !may_grow {
        let limit = if config.is_set("seq_length") { seq_length } else { most };
        for (corpus, range) in examples(run, parts) {
            corpus.check_fit(range, limit).map_err(|error| {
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
    let is_free = !config.is_set("seq_length") || may_grow;
    let held_out = needed_length(run, &parts[1..]).filter(|&it| is_free && it > seq_length);
    Ok(Survey {
        seq_length: Some(seq_length),
        held_out_length: held_out.map(|needed| fitted(run, needed)),
        must_chop: may_grow,
        ..Survey::default()
    })
}

fn fitted(run: &Run, needed: usize) -> usize {
    needed.next_multiple_of(LENGTH_STEP).min(run.model.max_positions)
}

/// `None` if `parts` have no examples.
fn needed_length(run: &Run, parts: &[&Part]) -> Option<usize> {
    examples(run, parts).into_iter().map(|(corpus, range)| corpus.whole_length(range)).max()
}

/// The parts of a split make one range, so that a message counts all of a file's examples.
fn examples<'a>(run: &Run, parts: &[&'a Part]) -> Vec<(&'a Corpus, Range<usize>)> {
    let ranges = parts.iter().flat_map(|part| part.ranges());
    let mut all: Vec<(&Corpus, Range<usize>)> = Vec::new();
    for (corpus, range) in ranges.filter(|(corpus, _)| packing(run).makes_examples(corpus)) {
        match all.last_mut() {
            Some((last, earlier)) if std::ptr::eq(*last, corpus) && earlier.end == range.start => {
                earlier.end = range.end;
            }
            _ => all.push((corpus, range)),
        }
    }
    all
}
