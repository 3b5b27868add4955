//! Weighted blends: each position goes to the source that is furthest behind its share.

use std::sync::{Arc, Mutex, PoisonError};

use super::{SampleOrder, Samples};
use crate::{Corpus, Error, Result, Sample};

/// Each source is built for this much more than its share, which changes its order.
const MARGIN: f64 = 1.005;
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

/// The samples of each corpus that has a share, and those shares.
pub(super) fn sources(
    corpora: &[(Arc<Corpus>, f64)],
    order: SampleOrder,
) -> Result<(Vec<Samples>, Vec<f64>)> {
    let given = || corpora.iter().map(|&(_, weight)| weight);
    let total: f64 = given().sum();
    if !(total > 0.0 && total.is_finite()) || given().any(|weight| weight < 0.0) {
        let weights: Vec<_> = given().collect();
        return Err(Error::Invalid(format!("the weights {weights:?} do not make a blend")));
    }
    let mut shares = normalized(given());
    let mut built = Vec::new();
    for ((corpus, _), share) in corpora.iter().zip(&shares).filter(|&(_, &share)| share > 0.0) {
        let wanted = order.wanted.map(|all| (all as f64 * share * MARGIN).ceil() as u64);
        let order = SampleOrder { wanted, ..order };
        built.push(Samples::new(corpus.clone(), 0..corpus.documents(), order)?);
    }
    if order.wanted.is_none() {
        shares = built.iter().map(|samples| samples.len() as f64).collect();
        built.retain(|samples| !samples.is_empty());
    }
    // Normalised a second time, as upstream, since the last bit decides ties.
    let total = numpy_sum(&shares);
    let weights = shares.iter().filter(|&&share| share > 0.0).map(|share| share / total);
    Ok((built, weights.collect()))
}

pub(super) struct Blend {
    pub sources: Vec<Samples>,
    weights: Vec<f64>,
    /// For every [`MILESTONE_SPACING`]th position up to the furthest that has been read, the
    /// samples that each source gave before it.
    milestones: Mutex<Vec<u64>>,
}

impl Blend {
    pub(super) fn new(sources: Vec<Samples>, weights: Vec<f64>) -> Self {
        Self { milestones: Mutex::new(vec![0; sources.len()]), sources, weights }
    }

    /// Its own memory, once `positions` have been read.
    pub(super) fn bytes(&self, positions: u64) -> u64 {
        (positions / MILESTONE_SPACING).saturating_mul(size_of_val(&*self.weights) as u64)
    }

    pub(super) fn read(&self, index: u64) -> Result<Sample> {
        let taken = self.taken_before(index);
        let source = self.choose(index, &taken);
        self.sources[source].read(taken[source])
    }

    fn taken_before(&self, index: u64) -> Vec<u64> {
        let mut milestones = self.milestones.lock().unwrap_or_else(PoisonError::into_inner);
        let count = self.sources.len();
        let milestone = (index / MILESTONE_SPACING).min((milestones.len() / count - 1) as u64);
        let mut taken = milestones[milestone as usize * count..][..count].to_vec();
        for position in milestone * MILESTONE_SPACING..index {
            let source = self.choose(position, &taken);
            taken[source] += 1;
            if (position + 1).is_multiple_of(MILESTONE_SPACING) {
                milestones.extend(&taken);
            }
        }
        taken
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
