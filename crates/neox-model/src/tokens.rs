//! A micro batch on its device.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_lowbit::nn::{Boundaries, Pairs, RandomKey};

/// Sequences of one length, with the token that follows each position.
#[derive(Clone, Debug)]
pub struct TokenBatch {
    /// `[samples, positions]`.
    pub inputs: Tensor<2, Int>,
    /// `[samples, positions]`: the inputs, one step on.
    pub targets: Tensor<2, Int>,
    /// The targets that count, by their place in the batch; `None` when all do.
    counted: Option<Vec<u32>>,
    /// `None` when each sample is one sequence.
    pub(crate) boundaries: Option<Boundaries>,
    /// Set when the samples are the answers of preference pairs.
    pub(crate) pairs: Option<Box<Pairs>>,
}

impl TokenBatch {
    /// Makes a batch of samples that lie back to back in `tokens`, `seq_length + 1` ids each.
    ///
    /// # Panics
    /// If `tokens` is empty or ends in the middle of a sample.
    pub fn new(tokens: &[u32], seq_length: usize, device: &Device) -> Self {
        let samples = tokens.chunks_exact(seq_length + 1);
        assert!(samples.len() > 0 && samples.remainder().is_empty(), "a batch is whole samples");
        let window = |skip: usize| {
            let ids = samples.clone().flat_map(|sample| &sample[skip..][..seq_length]);
            ids_tensor(ids.copied(), [samples.len(), seq_length], device)
        };
        Self { inputs: window(0), targets: window(1), counted: None, boundaries: None, pairs: None }
    }

    /// The same, with a loss that counts only the targets whose flag is set.
    ///
    /// # Panics
    /// As [`new`](Self::new), or if `counted` has not `seq_length` flags for each sample.
    pub fn masked(tokens: &[u32], counted: &[bool], seq_length: usize, device: &Device) -> Self {
        let batch = Self::new(tokens, seq_length, device);
        assert_eq!(counted.len(), batch.counted(), "each target has a flag");
        let places = (0..).zip(counted).filter_map(|(place, &counts)| counts.then_some(place));
        Self { counted: counted.contains(&false).then(|| places.collect()), ..batch }
    }

    /// The same, packed with examples that each see only themselves. `positions` has each input's
    /// position in its example.
    ///
    /// # Panics
    /// If there is not one for each input, or an example's do not count up from 0.
    #[must_use]
    pub fn packed(self, positions: &[u32]) -> Self {
        let [samples, length] = self.inputs.dims();
        assert_eq!(positions.len(), samples * length, "each input has a position");
        let is_packed =
            !positions.iter().copied().eq((0..length as u32).cycle().take(positions.len()));
        let boundaries =
            is_packed.then(|| Boundaries::new(positions, length, &self.inputs.device()));
        Self { boundaries, ..self }
    }

    /// The same, as preference pairs for DPO's loss: a chosen answer and then its rejected one.
    /// `reference` has the log-probability of each sample's counted targets under the reference model.
    ///
    /// # Panics
    /// If there is not one for each sample.
    #[must_use]
    pub fn paired(self, reference: &[f32], beta: f64) -> Self {
        let ([samples, length], device) = (self.inputs.dims(), self.inputs.device());
        assert_eq!(reference.len(), samples, "each answer has a reference");
        let answer = |&place: &u32| place / length as u32;
        let answers: Vec<_> = match self.counted_places() {
            Some(places) => places.iter().map(answer).collect(),
            None => (0..(samples * length) as u32).map(|place| answer(&place)).collect(),
        };
        let pairs = Pairs {
            answers: ids_tensor(answers.iter().copied(), [answers.len()], &device),
            reference: Tensor::from_data(reference, (&device, DType::F32)),
            beta: beta as f32,
        };
        Self { pairs: Some(Box::new(pairs)), ..self }
    }

    /// Whether its inputs and targets are all there is to it: it is not masked, packed or paired.
    pub fn is_plain(&self) -> bool {
        self.counted.is_none() && self.boundaries.is_none() && self.pairs.is_none()
    }

    /// What the loss is the mean over: so many targets, or so many pairs. Padding alone has none.
    pub fn counted(&self) -> usize {
        let targets =
            self.counted.as_ref().map_or_else(|| self.targets.shape().num_elements(), Vec::len);
        if self.pairs.is_some() && targets > 0 { self.targets.dims()[0] / 2 } else { targets }
    }

    /// Pairs take no dropout, which would count as a difference from the reference.
    pub(crate) fn noise(&self, key: Option<RandomKey>) -> Option<RandomKey> {
        key.filter(|_| self.pairs.is_none())
    }

    /// `None` when all count. When none does, the first stands in, so that every parameter still
    /// gets a gradient, which is zero.
    fn counted_places(&self) -> Option<&[u32]> {
        self.counted.as_deref().map(|places| if places.is_empty() { &[0] } else { places })
    }

    pub(crate) fn counted_rows(&self) -> Option<Tensor<1, Int>> {
        let places = self.counted_places()?;
        Some(ids_tensor(places.iter().copied(), [places.len()], &self.targets.device()))
    }
}

pub(crate) fn ids_tensor<const D: usize>(
    ids: impl Iterator<Item = u32>,
    shape: [usize; D],
    device: &Device,
) -> Tensor<D, Int> {
    let data = TensorData::new(ids.map(u32::cast_signed).collect(), shape);
    Tensor::from_data(data, (&device.clone().inner(), DType::I32))
}
