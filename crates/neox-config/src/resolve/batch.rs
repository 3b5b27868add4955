//! GPT-NeoX's batch arithmetic.

use super::parallel::Parallelism;
use crate::reader::{MAX_SIZE, Reader};
use crate::{Batch, Error, Model, Run, Steps};

const TOTAL: &str = "train_batch_size";
const MICRO: &str = "train_micro_batch_size_per_gpu";
const GAS: &str = "gradient_accumulation_steps";
const FACTORS: [&str; 3] = [MICRO, GAS, "global_num_gpus"];

pub(super) fn read(
    keys: &mut Reader,
    parallelism: &Parallelism,
    model: &Model,
) -> Result<Batch, Error> {
    let usual = if keys.config.inherited.is_some() { Run::SHORT_SEQ_LENGTH } else { usize::MAX };
    let given = keys.size("seq_length")?.unwrap_or(usual.min(model.max_positions));
    let seq_length = keys.config.survey.seq_length.unwrap_or(given);
    if seq_length > model.max_positions {
        let limit = keys.config.origin("max_position_embeddings");
        let problem = format!("{seq_length} is more than {}, from {limit}", model.max_positions);
        return Err(keys.error("seq_length", problem));
    }

    let is_auto = keys.word(MICRO, "auto");
    let [total, micro, gas] = [TOTAL, MICRO, GAS]
        .map(|key| if is_auto && key == MICRO { Ok(None) } else { keys.whole(key, 1..=MAX_SIZE) });
    let (mut total, micro, gas, ranks) = (total?, micro?, gas?, parallelism.data);
    if keys.config.is_from_recipe(TOTAL) {
        total = total.map(|total| total.next_multiple_of(micro.or(gas).unwrap_or(1) * ranks));
    }
    let fit = keys.config.fit.filter(|_| keys.config.has_auto_micro_batch());
    let micro = micro.or(fit.map(|fit| fit.micro as u64));
    let divide = |total: u64, key: &str, size: u64| {
        if total.is_multiple_of(size * ranks) {
            return Ok(total / (size * ranks));
        }
        let problem = format!(
            "{total} is not a multiple of `{key}` x data-parallel ranks = {size} x {ranks}"
        );
        Err(keys.error_after(&FACTORS, TOTAL, problem))
    };
    let (micro, gas) = match (total, micro, gas) {
        (None, ..) if is_auto => return Err(keys.missing(TOTAL)),
        (Some(total), Some(micro), None) => (micro, divide(total, MICRO, micro)?),
        (_, Some(micro), gas) => (micro, gas.unwrap_or(1)),
        (Some(total), None, gas) => {
            let gas = gas.unwrap_or(1);
            (divide(total, GAS, gas)?, gas)
        }
        (None, None, _) => return Err(keys.missing(MICRO)),
    };
    let samples = micro.saturating_mul(gas * ranks);
    let product = format!("`{MICRO}` x `{GAS}` x data-parallel ranks = {micro} x {gas} x {ranks}");
    if let Some(total) = total.filter(|&total| total != samples) {
        return Err(keys.error_after(&FACTORS, TOTAL, format!("{total} does not equal {product}")));
    }
    if samples > MAX_SIZE {
        return Err(keys.error(MICRO, format!("{product} is above {MAX_SIZE} samples a step")));
    }
    check_short_name(keys, gas)?;
    Ok(Batch { micro: micro as usize, accumulation: (gas * ranks) as usize, seq_length })
}

/// Pythia's configs have `gas`, which GPT-NeoX 1.0 overwrote with the accumulation that it derived.
fn check_short_name(keys: &mut Reader, accumulation: u64) -> Result<(), Error> {
    let causes: &[_] = if keys.config.is_set(TOTAL) { &FACTORS } else { &[GAS] };
    let is_overruled = keys.config.has_auto_micro_batch()
        || causes.iter().chain(&[TOTAL]).any(|key| keys.config.overrules(key, "gas"));
    match keys.effective_if(!is_overruled, |keys| keys.count("gas"))? {
        Some(gas) if gas != accumulation && !is_overruled => {
            let problem = format!(
                "is {gas}, but the batch has an accumulation of {accumulation}; use `{GAS}`"
            );
            Err(keys.error("gas", problem))
        }
        _ => Ok(()),
    }
}

/// Makes sure that the tokens of all training steps, and of all validations, can be counted.
pub(super) fn check_token_counts(keys: &Reader, batch: &Batch, steps: &Steps) -> Result<(), Error> {
    let per_batch = batch.global() as u64 * batch.seq_length as u64;
    let most_batches = i64::MAX as u64 / per_batch;
    let problem = format!("asks for more than 2^63 tokens, at {per_batch} a batch");
    if steps.train > most_batches {
        let key = if steps.epochs.is_some() { "train_epochs" } else { "train_iters" };
        return Err(keys.error(key, problem));
    }
    if !keys.config.is_word("eval_iters", "all")
        && steps.eval_batches > most_batches / (steps.train / steps.eval_interval + 1)
    {
        return Err(keys.error("eval_iters", problem));
    }
    Ok(())
}
