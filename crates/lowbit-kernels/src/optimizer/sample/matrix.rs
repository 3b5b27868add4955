//! Sampling a matrix whose update goes by rows, and trying that update on the sample.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Int, Tensor};
use lowbit_spec::WeightFormat;

use super::by_rows::ByRows;
use super::{Rounding, Sample, Sampler};
use crate::autodiff::raw;
use crate::excerpt::{Excerpt, Picks};
use crate::optimizer::carry::Carry;
use crate::optimizer::{Gate, ParameterState, Step, factored};
use crate::{Operand, RandomKey};

/// Rows of an INT8 weight in which zeros are counted.
const ROWS: usize = 32;

impl Sampler {
    /// [`push`](Self::push) for a matrix that may be factored or INT8. `step` is its next.
    pub fn push_matrix(
        &mut self,
        weight: &Operand,
        grad: Tensor<2>,
        state: &ParameterState,
        step: &Step,
        len: usize,
        key: RandomKey,
    ) {
        let (whole, device) = (*state.layout(), grad.device().inner());
        let (by_elements, mut rest) = state.clone().split(&device);
        // No figure depends on the values of an INT8 weight's blocks, so any will do.
        let floats = if weight.int8().is_some() { grad.clone() } else { weight.to_floats() };
        self.push(floats, grad.clone(), &by_elements, len, key);
        self.requests.last_mut().expect("it was just pushed").whole = whole;

        let mut take = |tensor: DispatchTensor| {
            let picks = Picks::all(tensor.shape().num_elements());
            self.excerpts.push(Excerpt { tensor, device: device.clone(), picks });
        };
        if let Some(codes) = weight.int8() {
            let [rows, _] = codes.dims();
            let rows: Vec<_> =
                (0..rows).step_by(rows.div_ceil(ROWS)).map(|row| row as i32).collect();
            let rows = Tensor::<1, Int>::from_data(&rows[..], (&device, DType::I32));
            take(raw(codes.select(rows).dequantize(DType::F32)));
            take(Carry::take_from(&mut rest).scales);
        }
        if let Some(marginals) = rest.pop() {
            take(factored::gains(&Gate::default(), &grad, marginals, step).1);
        }
    }
}

impl ByRows {
    /// Tries on `sample` what the fused update and the carry do of `step`.
    pub fn rounding(&self, sample: &Sample, step: &Step) -> Rounding {
        let (mut sample, mut step) = (sample.clone(), *step);
        if self.whole.factored {
            let bound = factored::bound(&step);
            for (grad, gain) in sample.grad.iter_mut().zip(&self.gains) {
                *grad = (*grad * gain).clamp(-bound, bound);
            }
            step = step.of_normalized(&self.whole);
        }
        if self.whole.weights == WeightFormat::Int8 {
            sample.weight.fill(0.0);
        }
        Rounding {
            weight_underflow: self.weight_underflow,
            ..sample.by_elements(&step, &self.carry_steps)
        }
    }
}
