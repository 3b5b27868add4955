//! Whether a DPO run's checkpoint has the reference's log-probabilities of all its pairs.

use indicatif::HumanCount;
use neox_store::{Checkpoint, Error, Reference};

use crate::{RunData, Setup};

/// Those that `checkpoint` keeps, if the run has a reference. The model that gave them is gone, and the
/// checkpoint's own would give others, so a pair that they lack is an error.
pub(crate) fn stored_reference(
    checkpoint: &Checkpoint,
    Setup { config, run, .. }: &Setup,
    data: &RunData,
) -> Result<Option<Reference>, Error> {
    if run.dpo.is_none_or(|dpo| dpo.reference_free) {
        return Ok(None);
    }
    let reference = checkpoint.reference()?.unwrap_or_default();
    let parts = [
        ("training", Some(&data.train)),
        ("validation", data.valid.as_ref()),
        ("test", data.test.as_ref()),
    ];
    let origin = config.origin(&data.training.paths_key());
    for (name, part) in parts.into_iter().filter_map(|(name, part)| Some((name, part?))) {
        let ((count, pairs), mut new) = (part.samples().each_example(), 0);
        for pair in pairs {
            let batch = part.batch_of([pair]).map_err(|error| Error::input(&origin, error))?;
            new += u64::from(reference.of(&batch).is_none());
        }
        if new > 0 {
            let problem = format!(
                "{} of the {} {name} pairs are new, or cut otherwise, and {folder} has the \
                 reference's log-probabilities only of those that its run began with; go back to \
                 those, or start a new run, with that model as its reference, by --from {folder} \
                 and another --out",
                HumanCount(new),
                HumanCount(count),
                folder = checkpoint.folder.display(),
            );
            return Err(Error::input(origin, problem));
        }
    }
    Ok(Some(reference))
}
