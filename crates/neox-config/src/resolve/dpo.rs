//! Whether a run trains on preferences, and how.

use crate::reader::{Bounds, Reader};
use crate::{Dpo, Error, Model};

const TRAIN_IMPL: &str = "train_impl";
const DATASET_IMPL: &str = "dataset_impl";
const PRECOMPUTED: &str = "precompute_model_name";

pub(super) fn read(
    keys: &mut Reader,
    model: &Model,
    notes: &mut Vec<String>,
) -> Result<Option<Dpo>, Error> {
    let asked = keys.choice(TRAIN_IMPL, &[("normal", false), ("dpo", true)])?;
    let pairwise = keys.choice(DATASET_IMPL, &[("gpt2", false), ("pairwise", true)])?;
    if asked.zip(pairwise).is_some_and(|(asked, pairwise)| asked != pairwise) {
        let problem =
            "`pairwise` goes with `dpo`, and `gpt2` with `normal`, but the run is the other";
        return Err(keys.conflict(DATASET_IMPL, problem, TRAIN_IMPL));
    }
    let has_pairs = keys.config.survey.has_pairs || keys.config.is_set("pos_train_data_paths");
    let is_dpo = asked.or(pairwise).unwrap_or(has_pairs);
    let dpo = keys.effective_if(is_dpo, |keys| {
        let beta = keys.number("dpo_beta", Bounds::Positive)?.unwrap_or(0.1);
        Ok::<_, Error>(Dpo { beta, reference_free: keys.flag("dpo_reference_free")? })
    })?;
    if !is_dpo {
        return Ok(None);
    }
    if keys.config.is_set(PRECOMPUTED) && !dpo.reference_free {
        let problem = "neox8 does not read GPT-NeoX's precomputed log-probabilities; remove the \
                       key, and it works out those of the model that the run starts from";
        return Err(keys.error(PRECOMPUTED, problem));
    }
    if model.hidden_dropout > 0.0 || model.attention_dropout > 0.0 {
        notes.push("DPO trains with dropout off, as its reference has none".to_owned());
    }
    Ok(Some(dpo))
}
