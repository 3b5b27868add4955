//! Weighted blends: each position goes to the source that is furthest behind its share.

use std::sync::Arc;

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

pub(super) struct Blend {
    sources: Vec<Samples>,
    weights: Vec<f64>,
    /// For every [`MILESTONE_SPACING`]th position, the samples that each source gave before it.
    milestones: Vec<u64>,
}

impl Blend {
    pub(super) fn new(sources: &[(Arc<Corpus>, f64)], order: SampleOrder) -> Result<Self> {
        let given = || sources.iter().map(|&(_, weight)| weight);
        let total: f64 = given().sum();
        if !(total > 0.0 && total.is_finite()) || given().any(|weight| weight < 0.0) {
            let weights: Vec<_> = given().collect();
            return Err(Error::Invalid(format!("the weights {weights:?} do not make a blend")));
        }
        let mut shares = normalized(given());
        let mut built = Vec::new();
        for ((corpus, _), share) in sources.iter().zip(&shares).filter(|&(_, &share)| share > 0.0) {
            let wanted = order.wanted.map(|all| (all as f64 * share * MARGIN).ceil() as u64);
            let order = SampleOrder { wanted, ..order };
            built.push(Samples::new(corpus.clone(), 0..corpus.documents(), order)?);
        }
        if order.wanted.is_none() {
            shares = built.iter().map(|samples| samples.len() as f64).collect();
        }
        // Normalised a second time, as upstream, since the last bit decides ties.
        let total = numpy_sum(&shares);
        let weights = shares.iter().filter(|&&share| share > 0.0).map(|share| share / total);
        if order.wanted.is_none() {
            built.retain(|samples| !samples.is_empty());
        }

        let mut blend = Self { sources: built, weights: weights.collect(), milestones: Vec::new() };
        let mut taken = vec![0; blend.sources.len()];
        let positions = blend.len().max(order.wanted.unwrap_or(0));
        for position in 0..positions {
            if position.is_multiple_of(MILESTONE_SPACING) {
                blend.milestones.extend(&taken);
            }
            let source = blend.choose(position, &taken);
            taken[source] += 1;
        }
        Ok(blend)
    }

    pub(super) fn sources(&self) -> &[Samples] {
        &self.sources
    }

    pub(super) fn len(&self) -> u64 {
        self.sources.iter().map(Samples::len).sum()
    }

    pub(super) fn read(&self, index: u64) -> Result<Sample> {
        let (milestone, count) = (index / MILESTONE_SPACING, self.sources.len());
        let mut taken = self.milestones[milestone as usize * count..][..count].to_vec();
        for position in milestone * MILESTONE_SPACING..index {
            let source = self.choose(position, &taken);
            taken[source] += 1;
        }
        let source = self.choose(index, &taken);
        self.sources[source].read(taken[source])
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
