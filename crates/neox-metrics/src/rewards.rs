//! How far a model has come to prefer the chosen answers.

use serde::{Deserialize, Serialize};

/// Means over preference pairs. An answer's reward is β times what its log-probability has gained
/// over the reference's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rewards {
    /// The share of pairs whose chosen answer has the higher reward.
    #[serde(rename = "reward_accuracy")]
    pub accuracy: f64,
    /// The chosen answer's reward less the rejected one's.
    #[serde(rename = "reward_margin")]
    pub margin: f64,
}

impl Rewards {
    /// The sums that they are the means of, given each chosen answer's reward and then its rejected
    /// one's. Those of several batches or ranks can be added.
    pub fn sums(rewards: &[f64]) -> [f64; 3] {
        let margins = rewards.chunks_exact(2).map(|pair| pair[0] - pair[1]);
        [margins.len() as f64, margins.clone().filter(|&it| it > 0.0).count() as f64, margins.sum()]
    }

    /// From such [`sums`](Self::sums); `None` without any pair.
    pub fn from_sums([pairs, wins, margins]: [f64; 3]) -> Option<Self> {
        (pairs > 0.0).then(|| Self { accuracy: wins / pairs, margin: margins / pairs })
    }

    /// Under GPT-NeoX's names.
    pub(crate) fn named(self) -> [(&'static str, f64); 2] {
        [("reward_acc", self.accuracy), ("margins", self.margin)]
    }
}
