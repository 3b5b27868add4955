use burn::backend::Flex;
use burn::tensor::TensorData;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{Norm, NormKernels, Standard};
use crate::host::{Floats, FloatsMut, Rows, by_rows, dense, empty_like, math, to_vec, vectorized};

/// Rows whose shares of the parameters' gradients one task adds up.
const BAND: usize = 32;

/// What standardising a group did to it.
struct Scaling {
    factor: f32,
    /// The factor falls by `factor · pull · u` for each unit that a standardised value `u` gains.
    pull: f32,
}

#[inline(always)]
fn centre(values: &mut [f32], norm: Norm) {
    if norm.standard == Standard::Variance {
        let mean = math::sum(values) / values.len() as f32;
        for value in values {
            *value -= mean;
        }
    }
}

#[inline(always)]
fn standardize(values: &mut [f32], norm: Norm) -> Scaling {
    // Centre first: mean(x²) − mean² cancels badly when the mean is large.
    centre(values, norm);
    let (squares, count) = (math::dot(values, values), values.len() as f32);
    let (size, pull) = match norm.standard {
        Standard::Length if squares.sqrt() < norm.epsilon => (norm.epsilon, 0.0),
        Standard::Length => (squares.sqrt(), 1.0),
        _ => ((squares / count + norm.epsilon).sqrt(), count.recip()),
    };
    math::multiply(values, size.recip());
    Scaling { factor: size.recip(), pull }
}

/// Turns a row of the output's gradient into the input's, and adds its shares of the gradients of
/// the gain and the bias to `sums`. The row of `inputs` is used up.
#[inline(always)]
fn backward(inputs: &mut [f32], grads: &mut [f32], gain: &[f32], sums: &mut [f32], norm: Norm) {
    let (gain_sums, bias_sums) = sums.split_at_mut(gain.len());
    math::add(bias_sums, grads);
    let size = gain.len() / norm.groups;
    let groups = inputs.chunks_exact_mut(size).zip(grads.chunks_exact_mut(size));
    let parameters = gain.chunks_exact(size).zip(gain_sums.chunks_exact_mut(size));
    for ((units, grads), (gain, sums)) in groups.zip(parameters) {
        let Scaling { factor, pull } = standardize(units, norm);
        for (((sum, grad), unit), gain) in sums.iter_mut().zip(&mut *grads).zip(&*units).zip(gain) {
            *sum += *grad * unit;
            *grad *= gain;
        }
        let alignment = math::dot(grads, units) * pull;
        centre(grads, norm);
        for (grad, unit) in grads.iter_mut().zip(&*units) {
            *grad = factor * (*grad - unit * alignment);
        }
    }
}

impl NormKernels for Flex {
    fn normalize_rows(x: FlexTensor, gain: FlexTensor, bias: FlexTensor, norm: Norm) -> FlexTensor {
        let [gain, bias] = [gain, bias].map(to_vec);
        let (mut output, x) = (empty_like(&x, x.dtype()), dense(x));
        let (x, width) = (Floats::of(&x), gain.len());
        by_rows(
            [Rows::write(&mut output, width)],
            #[inline(always)]
            |row, [values], _| {
                x.widen(row * width, values);
                for group in values.chunks_exact_mut(width / norm.groups) {
                    standardize(group, norm);
                }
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
        norm: Norm,
    ) -> (FlexTensor, FlexTensor, FlexTensor) {
        let (dtype, gain) = (gain.dtype(), to_vec(gain));
        let (mut grad_x, x, grad) = (empty_like(&x, x.dtype()), dense(x), dense(grad));
        let (x, grad, width) = (Floats::of(&x), Floats::of(&grad), gain.len());
        let band_sums = |(band, mut output): (usize, FloatsMut)| {
            let [mut inputs, mut grads, mut sums] = [1, 1, 2].map(|rows| vec![0.0; rows * width]);
            for start in (0..output.len()).step_by(width) {
                x.widen(band * BAND * width + start, &mut inputs);
                grad.widen(band * BAND * width + start, &mut grads);
                vectorized(
                    #[inline(always)]
                    || backward(&mut inputs, &mut grads, &gain, &mut sums, norm),
                );
                output.narrow(start, &grads);
            }
            sums
        };
        let bands: Vec<_> = FloatsMut::of(&mut grad_x).chunks(BAND * width).enumerate().collect();
        let mut totals = vec![0.0; 2 * width];
        for sums in bands.into_par_iter().map(band_sums).collect::<Vec<_>>() {
            math::add(&mut totals, &sums);
        }
        let [grad_gain, grad_bias] = [&totals[..width], &totals[width..]]
            .map(|sums| FlexTensor::from_data(TensorData::from(sums).convert_dtype(dtype)));
        (grad_x, grad_gain, grad_bias)
    }
}
