use burn::backend::Flex;
use burn::tensor::DType;
use burn_flex::FlexTensor;

use super::NormKernels;
use crate::host::{Floats, Rows, by_rows, dense, empty_like, math};
use crate::reduce::ReduceKernels;

/// Brings a row to zero mean and unit variance, and returns the factor that did the latter.
#[inline(always)]
fn standardize(row: &mut [f32], epsilon: f32) -> f32 {
    let mean = math::sum(row) / row.len() as f32;
    // Centre first: mean(x²) − mean² cancels badly when the mean is large.
    for value in row.iter_mut() {
        *value -= mean;
    }
    let factor = 1.0 / (math::dot(row, row) / row.len() as f32 + epsilon).sqrt();
    math::multiply(row, factor);
    factor
}

impl NormKernels for Flex {
    fn normalize_rows(
        x: FlexTensor,
        gain: FlexTensor,
        bias: FlexTensor,
        epsilon: f32,
    ) -> FlexTensor {
        let [gain, bias] = [gain, bias].map(|tensor| Floats::of(&dense(tensor)).to_vec());
        let (mut output, x) = (empty_like(&x, x.dtype()), dense(x));
        let (x, width) = (Floats::of(&x), gain.len());
        by_rows(
            [Rows::write(&mut output, width)],
            #[inline(always)]
            |row, [values], _| {
                x.widen(row * width, values);
                standardize(values, epsilon);
                for ((value, gain), bias) in values.iter_mut().zip(&gain).zip(&bias) {
                    *value = *value * gain + bias;
                }
            },
        );
        output
    }

    fn normalize_rows_gradient(
        x: FlexTensor,
        gain: FlexTensor,
        grad: FlexTensor,
        epsilon: f32,
    ) -> (FlexTensor, FlexTensor, FlexTensor) {
        let (dtype, gain) = (gain.dtype(), Floats::of(&dense(gain)).to_vec());
        let grad_bias = Self::sum_columns(grad.clone(), dtype);
        let (mut grad_x, mut shares) = (empty_like(&x, x.dtype()), empty_like(&x, DType::F32));
        let (x, grad) = (dense(x), dense(grad));
        let (x, grad, width) = (Floats::of(&x), Floats::of(&grad), gain.len());
        by_rows(
            [Rows::write(&mut grad_x, width), Rows::write(&mut shares, width)],
            #[inline(always)]
            |row, [grads, shares], unit| {
                x.widen(row * width, unit);
                grad.widen(row * width, grads);
                let factor = standardize(unit, epsilon);
                for (((share, grad), unit), gain) in
                    shares.iter_mut().zip(&mut *grads).zip(&*unit).zip(&gain)
                {
                    *share = *grad * unit;
                    *grad *= gain;
                }
                let mean = math::sum(grads) / width as f32;
                let alignment = math::dot(grads, unit) / width as f32;
                for (grad, unit) in grads.iter_mut().zip(&*unit) {
                    *grad = factor * (*grad - mean - unit * alignment);
                }
            },
        );
        (grad_x, Self::sum_columns(shares, dtype), grad_bias)
    }
}
