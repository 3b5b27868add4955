//! `neox8 eval` on preference records: how often the chosen answer is the likelier.

use burn::tensor::Device;
use neox_data::Sample;
use neox_infer::Agreement;
use neox_model::GptNeox;
use serde_json::json;

use crate::output::{Failure, result};

pub fn run(
    (model, device): (GptNeox, Device),
    pairs: impl Iterator<Item = neox_data::Result<Vec<Sample>>>,
    as_json: bool,
) -> Result<(), Failure> {
    let Agreement { pairs, wins, wins_per_token, nats, tokens } =
        neox_infer::evaluate_preferences(&model, pairs, &device).map_err(|error| match error {
            neox_infer::Error::NothingToScore => Failure::BadInput(format!("--data: {error}")),
            other => other.into(),
        })?;
    let [accuracy, per_token] = [wins, wins_per_token].map(|wins| wins as f64 / pairs as f64);
    let [chosen, rejected] = [0, 1].map(|side| nats[side] / tokens[side] as f64);
    let margin = (nats[1] - nats[0]) / pairs as f64;
    result(if as_json {
        let object = json!({
            "pairs": pairs,
            "accuracy": accuracy,
            "accuracy_per_token": per_token,
            "margin": margin,
            "loss": chosen,
            "rejected_loss": rejected,
        });
        object.to_string()
    } else {
        format!(
            "chosen is likelier  {:.1}% ({wins} of {pairs} pairs)\n\
             per token           {:.1}% ({wins_per_token} of {pairs} pairs)\n\
             margin              {margin:.5}\n\
             loss, chosen        {chosen:.5}\n\
             loss, rejected      {rejected:.5}",
            100.0 * accuracy,
            100.0 * per_token,
        )
    });
    Ok(())
}
