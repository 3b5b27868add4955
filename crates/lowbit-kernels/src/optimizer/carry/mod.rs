//! Moves a weight that is stored in INT8, by way of its carry: how far each element is from where it
//! would be in floats. Rounding a code changes the carry by as much, so no error builds up.
//!
//! Momentum is such a distance too. A weight that follows a mean of past updates lags behind one that
//! takes each at once, and closes 1 − β of the gap in every step. So one byte serves as both.

mod codec;
#[cfg(feature = "cubecl")]
mod cube;
mod host;

#[cfg(feature = "cubecl")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, DispatchTensor, backend_extension};
use burn::tensor::Tensor;

use super::Gate;
use crate::Int8Matrix;
use crate::autodiff::raw;
use crate::optional::{Optional, optional};
use codec::Motion;

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait CarryKernels: Backend {
    /// Updates the first four in place.
    #[fusion(meta = |words, scales, carry, carry_scales, _, _, _| (
        TensorSpec::new(words.shape.clone(), words.dtype),
        TensorSpec::new(scales.shape.clone(), scales.dtype),
        TensorSpec::new(carry.shape.clone(), carry.dtype),
        TensorSpec::new(carry_scales.shape.clone(), carry_scales.dtype),
    ))]
    fn move_codes(
        words: IntTensor<Self>,
        scales: FloatTensor<Self>,
        carry: IntTensor<Self>,
        carry_scales: FloatTensor<Self>,
        drive: FloatTensor<Self>,
        #[extension_type] gate: Optional<Self>,
        k: Motion,
    ) -> (IntTensor<Self>, FloatTensor<Self>, IntTensor<Self>, FloatTensor<Self>);
}

/// What moves a weight.
pub(super) enum Drive {
    /// What its codes' values have become in floats. It goes to the nearest codes at once.
    Towards(Tensor<2>),
    /// It decays to `keep` of itself, and descends along `direction` with momentum.
    Along { direction: Tensor<2>, lr: f32, keep: f32, momentum: f32 },
}

/// Signed bytes, with a scale for each row.
pub(super) struct Carry {
    codes: DispatchTensor,
    pub scales: DispatchTensor,
}

impl Carry {
    /// From the end of a state's tensors.
    pub fn take_from(tensors: &mut Vec<DispatchTensor>) -> Self {
        let mut last = || tensors.pop().expect("an INT8 weight has a carry");
        Self { scales: last(), codes: last() }
    }

    pub fn into_tensors(self) -> [DispatchTensor; 2] {
        [self.codes, self.scales]
    }

    pub fn apply(
        self,
        gate: &Gate,
        weight: Int8Matrix,
        drive: Drive,
        phase: u32,
    ) -> (Int8Matrix, Self) {
        let (drive, k) = match drive {
            // Twice a gap of half a step or more is a whole one, however it is rounded.
            Drive::Towards(target) => {
                (target, Motion { keep: 1.0, gain: 1.0, less: 1.0, release: 2.0, phase })
            }
            Drive::Along { direction, lr, keep, momentum } => {
                (direction, Motion { keep, gain: -lr, less: 0.0, release: 1.0 - momentum, phase })
            }
        };
        let ([_, columns], (words, scales)) = (weight.dims(), weight.into_words_and_scales());
        let gate = optional(gate.factor().cloned());
        let (words, scales, codes, carry_scales) = Dispatch::move_codes(
            raw(words),
            raw(scales),
            self.codes,
            self.scales,
            raw(drive),
            gate,
            k,
        );
        let (words, scales) = (Tensor::from_dispatch(words), Tensor::from_dispatch(scales));
        (Int8Matrix::from_words(words, scales, columns), Self { codes, scales: carry_scales })
    }
}
