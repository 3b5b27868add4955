//! Where the tokens of a batch lie in their sequences.

use std::ops::Range;

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use lowbit_kernels::{Boundaries, Pieces, Placement, RotaryTable};

/// Samples of one length, each a sequence or packed with several. Make it once for a batch, and give
/// it to every [`Attention`](super::Attention).
#[derive(Clone, Debug)]
pub struct Sequences {
    /// Those of each sample. They begin above 0 only in decoding.
    pub(super) positions: Range<usize>,
    pub(super) boundaries: Option<Boundaries>,
    /// With these, there is one sample, and `positions` only counts its tokens.
    pub(super) pieces: Option<Pieces>,
    /// A row for each token of a sample or, with `boundaries`, of the whole batch.
    pub(super) rotary: Option<RotaryTable>,
}

impl Sequences {
    /// Samples that are one sequence each, at these `positions`. With a `rotary` table, attention
    /// turns queries and keys by their positions.
    pub fn new(positions: Range<usize>, rotary: Option<&RotaryTable>) -> Self {
        let rotary = rotary.map(|table| table.starting_at(positions.start));
        Self { positions, boundaries: None, pieces: None, rotary }
    }

    /// Samples that are packed with examples, of which none sees another.
    pub fn packed(boundaries: &Boundaries, rotary: Option<&RotaryTable>, device: &Device) -> Self {
        let [samples, length] = boundaries.dims();
        let plain = Self { boundaries: Some(boundaries.clone()), ..Self::new(0..length, None) };
        Self { rotary: rotary.map(|it| it.at(plain.positions(samples * length, device))), ..plain }
    }

    /// The next tokens of several sequences, for [`Attention::mix_cached`](super::Attention::mix_cached).
    pub fn continued(pieces: &Pieces, rotary: Option<&RotaryTable>, device: &Device) -> Self {
        let tokens = pieces.positions().len();
        let plain = Self { pieces: Some(pieces.clone()), ..Self::new(0..tokens, None) };
        Self { rotary: rotary.map(|it| it.at(plain.positions(tokens, device))), ..plain }
    }

    /// The position of each of the batch's `tokens` in its sequence.
    pub fn positions(&self, tokens: usize, device: &Device) -> Tensor<1, Int> {
        let positions: Vec<_> = match (&self.boundaries, &self.pieces) {
            (Some(boundaries), _) => boundaries.positions().map(u32::cast_signed).collect(),
            (_, Some(pieces)) => pieces.positions().iter().map(|it| it.cast_signed()).collect(),
            _ => self.positions.clone().cycle().take(tokens).map(|it| it as i32).collect(),
        };
        Tensor::from_data(
            TensorData::new(positions, [tokens]),
            (&device.clone().inner(), DType::I32),
        )
    }

    pub(super) fn placement(&self) -> Placement<'_> {
        Placement { boundaries: self.boundaries.as_ref(), rotary: self.rotary.as_ref() }
    }
}
