//! Whether a run resumes on the data that it had, and in the same order.

use std::slice;

use neox_config::{Batch, DataSets, Run};
use neox_store::{Checkpoint, Description, Error};

use crate::setup::blame;
use crate::{RunData, Setup, data};

/// Refuses other training files than those of `checkpoint`, unless they were asked for and
/// there are steps left to train on them. Returns notes on the samples.
pub(super) fn reconcile_data(
    ours: &Description,
    checkpoint: &Checkpoint,
    setup @ Setup { config, run, .. }: &Setup,
    data: &RunData,
) -> Result<Vec<String>, Error> {
    let (saved, folder) = (checkpoint.description(), checkpoint.folder.display());
    let then = digests(&saved.data_fingerprint);
    let has_other_tokens = digests(&ours.data_fingerprint) != then;
    let has_other_files = match &saved.input_fingerprint {
        Some(_) => ours.input_fingerprint != saved.input_fingerprint,
        None => has_other_tokens && !gave_tokens(setup, checkpoint, &then)?,
    };
    let origin = config.origin(&data.training.paths_key());
    let anew = "to start again on it, give another --out";
    let (before, now, step) = (checkpoint.config()?, config.to_json(), checkpoint.position().step);
    let is_other =
        has_other_files || has_other_tokens && before["data_fields"] != now["data_fields"];
    // By its own length, since epochs over other data have another.
    let had_finished = saved.last_step(&before).is_some_and(|last| step >= last);
    let is_as_long = ["train_iters", "train_epochs"].iter().all(|&key| before[key] == now[key]);
    let has_no_step_left = step >= run.steps.train;
    if is_other && had_finished && (is_as_long || has_no_step_left) {
        let problem = format!(
            "{folder} has finished its training on other data than this; {anew}; to train that \
                 model further on it, also give --from {folder}"
        );
        return Err(Error::input(origin, problem));
    }
    if is_other && has_no_step_left {
        let problem = format!(
            "on this other data the run has {} steps, and {folder} has taken {step} already; {anew}",
            run.steps.train
        );
        return Err(Error::input(origin, problem));
    }
    if has_other_files && !run.data.allow_changed {
        let problem = format!(
            "this is other data than {folder} was trained on: its files have changed; \
                 {anew}; to go on with it from there, add --set allow_changed_data=true"
        );
        return Err(Error::input(origin, problem));
    }

    let is_migrating = saved.predates_examples();
    let mut notes = Vec::new();
    if is_migrating {
        notes.extend(corrections(ours, saved, has_other_tokens && !has_other_files, run, data));
    }
    let shape = |batch: Batch| (batch.micro.saturating_mul(batch.accumulation), batch.seq_length);
    let is_comparable = !is_migrating || !has_other_tokens && !data.train.samples().has_examples();
    let data = format!("the training data of {origin}");
    let reordering = [
        (has_other_files, &*data),
        (is_comparable && ours.data_fingerprint != saved.data_fingerprint, &*data),
        (ours.seed != saved.seed, "`seed`"),
        (is_comparable && shape(ours.batch) != shape(saved.batch), "the batch"),
        (is_comparable && ours.training_samples != saved.training_samples, "the number of samples"),
    ];
    if let Some((_, what)) = reordering.iter().find(|(changed, _)| *changed) {
        notes.push(format!(
            "{what} changed since the checkpoint, so samples come in another order and may repeat"
        ));
    }
    let validation = [&ours.validation_fingerprint, &saved.validation_fingerprint];
    if !is_migrating && validation[0] != validation[1] && validation.iter().all(|it| !it.is_empty())
    {
        let note = "the validation data changed since the checkpoint, so its losses will not \
                        compare with those before";
        notes.push(note.to_owned());
    }
    Ok(notes)
}

/// Says what a run that began with `saved` does otherwise from here on.
fn corrections(
    ours: &Description,
    saved: &Description,
    has_other_tokens: bool,
    run: &Run,
    data: &RunData,
) -> Option<String> {
    let (has_examples, length) = (data.train.samples().has_examples(), ours.batch.seq_length);
    let longer = format!("samples have {length} tokens, so that examples are whole");
    let corrections = [
        (
            ours.tokenizer_fingerprint != saved.tokenizer_fingerprint,
            "the tokenizer's files are read as transformers reads them",
        ),
        (has_other_tokens, "the same files give other tokens or labels"),
        (
            has_examples,
            "examples see only themselves, and each comes once an epoch, in a new order",
        ),
        (has_examples && length > saved.batch.seq_length, &*longer),
        (
            has_examples || run.data.mask_after_eod,
            "a step's loss is the mean over all its counted tokens",
        ),
        (ours.frozen.is_some(), "a token's outliers do not depend on its batch"),
        (
            data.valid.is_some(),
            "validation scores the same samples each time, so its losses will not compare with those before",
        ),
    ];
    let made: Vec<_> = corrections.iter().filter(|(is_made, _)| *is_made).map(|it| it.1).collect();
    let start = "this run began in an earlier release, and goes on corrected";
    (!made.is_empty()).then(|| format!("{start}: {}", made.join("; ")))
}

/// The SHA-256 digests of the corpora in a data fingerprint, less their weights and ranges.
fn digests(fingerprint: &str) -> Vec<&str> {
    fingerprint.split(|c: char| !c.is_ascii_hexdigit()).filter(|word| word.len() == 64).collect()
}

/// Whether the run's training files, by the rules that `checkpoint` was written under, give the
/// corpora of these `digests`.
fn gave_tokens(
    setup @ Setup { config, run, .. }: &Setup,
    checkpoint: &Checkpoint,
    digests: &[&str],
) -> Result<bool, Error> {
    let (key, corpora): (_, Vec<_>) = match &run.data.sets {
        DataSets::Split { paths, .. } => ("data_path", vec![(&paths[..], None)]),
        DataSets::Lists { lists: [sets, ..], .. } => {
            let corpora =
                sets.iter().map(|set| (slice::from_ref(&set.path), set.labels.as_deref()));
            ("train_data_paths", corpora.collect())
        }
    };
    for (&(paths, labels), digest) in corpora.iter().zip(digests) {
        let earlier = checkpoint.earlier_corpora(paths, &data::names(setup)?.into(), labels);
        let earlier = earlier.map_err(blame(config, key))?;
        if !earlier.iter().any(|corpus| corpus.fingerprint() == *digest) {
            return Ok(false);
        }
    }
    Ok(corpora.len() == digests.len())
}
