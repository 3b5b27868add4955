//! What a sample needs beside its blocks, where the update goes by rows.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Int, Tensor};
use lowbit_spec::WeightFormat;

use super::{Rounding, Sample, Sampler};
use crate::autodiff::raw;
use crate::excerpt::{Excerpt, Picks};
use crate::optimizer::carry::Carry;
use crate::optimizer::{Gate, Layout, ParameterState, Step, factored};
use crate::{Operand, RandomKey};

/// Rows of an INT8 weight in which zeros are counted.
const ROWS: usize = 32;

#[derive(Clone, Debug)]
pub struct ByRows {
    whole: Layout,
    /// What each sampled gradient is multiplied by, if the second moment is factored.
    gains: Vec<f32>,
    /// The scale of each sampled element's carry, if the weight is INT8.
    carry_steps: Vec<f32>,
    weight_underflow: Option<f64>,
}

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
    /// From the excerpts that [`Sampler::push_matrix`] asked for.
    pub fn new(whole: Layout, picks: Picks, mut next: impl FnMut() -> Vec<f32>) -> Self {
        let Layout { len, columns, .. } = whole;
        let mut by_rows =
            Self { whole, gains: Vec::new(), carry_steps: Vec::new(), weight_underflow: None };
        if whole.weights == WeightFormat::Int8 {
            let (rows, scales) = (next(), next());
            let zeros = rows.chunks(columns).map(|row| row.iter().filter(|&&it| it == 0.0).count());
            let zeros: Vec<_> = zeros.filter(|&zeros| zeros < columns).collect();
            by_rows.weight_underflow = (!zeros.is_empty())
                .then(|| zeros.iter().sum::<usize>() as f64 / (zeros.len() * columns) as f64);
            by_rows.carry_steps = picks.places().map(|place| scales[place / columns]).collect();
        }
        if whole.factored {
            let gains = next();
            let gain = |place| gains[place / columns] * gains[len / columns + place % columns];
            by_rows.gains = picks.places().map(gain).collect();
        }
        by_rows
    }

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
