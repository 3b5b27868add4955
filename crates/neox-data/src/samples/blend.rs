//! Weighted blends: each position goes to the source that is furthest behind its share.

use std::sync::{Mutex, PoisonError};

use crate::{Error, Result};

/// Positions from one record of the sources' counts to the next. Those between are replayed.
const MILESTONE_SPACING: u64 = 1024;

/// The weights that `weight_by_num_documents` gives corpora of so many `documents`. As in
/// GPT-NeoX, one with a share f of all documents weighs f^alpha · (1 - f).
pub fn weights_by_documents(documents: &[usize], alpha: f64) -> Vec<f64> {
    if documents.len() == 1 {
        return vec![1.0];
    }
    let shares = normalized(documents.iter().map(|&count| count as f64));
    let raised = normalized(shares.iter().map(|share| share.powf(alpha)));
    normalized(raised.iter().zip(&shares).map(|(raised, share)| raised * (1.0 - share)))
}

/// The share of a blend that each of `weights` asks for.
pub(super) fn shares(weights: Vec<f64>) -> Result<Vec<f64>> {
    let total: f64 = weights.iter().sum();
    if !(total > 0.0 && total.is_finite()) || weights.iter().any(|&weight| weight < 0.0) {
        return Err(Error::Invalid(format!("the weights {weights:?} do not make a blend")));
    }
    Ok(normalized(weights.into_iter()))
}

pub(super) struct Blend {
    weights: Vec<f64>,
    /// For every [`MILESTONE_SPACING`]th position up to the furthest that has been read, the
    /// samples that each source gave before it.
    milestones: Mutex<Vec<u64>>,
}

impl Blend {
    /// It has a source for each of `shares` that is not 0.
    pub(super) fn new(shares: &[f64]) -> Self {
        // Normalised a second time, as upstream, since the last bit decides ties.
        let total = numpy_sum(shares);
        let weights: Vec<_> = shares.iter().filter(|&&it| it > 0.0).map(|it| it / total).collect();
        Self { milestones: Mutex::new(vec![0; weights.len()]), weights }
    }

    /// Its own memory, once `positions` have been read.
    pub(super) fn bytes(&self, positions: u64) -> u64 {
        (positions / MILESTONE_SPACING).saturating_mul(size_of_val(&*self.weights) as u64)
    }

    /// The source of sample `index`, and its index there.
    pub(super) fn locate(&self, index: u64) -> (usize, u64) {
        let mut milestones = self.milestones.lock().unwrap_or_else(PoisonError::into_inner);
        let count = self.weights.len();
        let milestone = (index / MILESTONE_SPACING).min((milestones.len() / count - 1) as u64);
        let mut taken = milestones[milestone as usize * count..][..count].to_vec();
        for position in milestone * MILESTONE_SPACING..index {
            let source = self.choose(position, &taken);
            taken[source] += 1;
            if (position + 1).is_multiple_of(MILESTONE_SPACING) {
                milestones.extend(&taken);
            }
        }
        let source = self.choose(index, &taken);
        (source, taken[source])
    }

    /// The first of the sources that are furthest behind.
    fn choose(&self, position: u64, taken: &[u64]) -> usize {
        let lag =
            |source: usize| self.weights[source] * position.max(1) as f64 - taken[source] as f64;
        (1..taken.len()).fold(0, |best, source| if lag(source) > lag(best) { source } else { best })
    }
}

fn normalized(weights: impl Iterator<Item = f64> + Clone) -> Vec<f64> {
    let total: f64 = weights.clone().sum();
    weights.map(|weight| weight / total).collect()
}

/// Adds in the order of `numpy.sum`: eight running sums, over halves of at most 128 values.
fn numpy_sum(values: &[f64]) -> f64 {
    if values.len() > 128 {
        let (left, right) = values.split_at(values.len() / 16 * 8);
        return numpy_sum(left) + numpy_sum(right);
    }
    let (blocks, rest) = values.as_chunks::<8>();
    let [a, b, c, d, e, f, g, h] =
        std::array::from_fn(|lane| blocks.iter().map(|block| block[lane]).sum::<f64>());
    rest.iter().fold(((a + b) + (c + d)) + ((e + f) + (g + h)), |sum, value| sum + value)
}
