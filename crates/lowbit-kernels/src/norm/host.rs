use burn::backend::Flex;
use burn::tensor::{DType, TensorData};
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{Norm, NormKernels, Standard};
use crate::host::{
    Floats, FloatsMut, Rows, by_rows, dense, empty, empty_like, math, to_vec, vectorized,
};
use crate::optional::Optional;

/// Rows whose shares of the parameters' gradients one task adds up.
const BAND: usize = 32;

/// What is taken from a group's values, and what they are then multiplied by.
type Statistics = [f32; 2];

/// Returns what it has taken from each.
#[inline(always)]
fn centre(values: &mut [f32], norm: Norm) -> f32 {
    if norm.standard != Standard::Variance {
        return 0.0;
    }
    let mean = math::sum(values) / values.len() as f32;
    for value in values {
        *value -= mean;
    }
    mean
}

#[inline(always)]
fn standardize(values: &mut [f32], norm: Norm) -> Statistics {
    // Centre first: mean(x²) − mean² cancels badly when the mean is large.
    let mean = centre(values, norm);
    let squares = math::dot(values, values);
    let size = match norm.standard {
        // Not `max`, which would hide a NaN.
        Standard::Length if squares.sqrt() < norm.epsilon => norm.epsilon,
        Standard::Length => squares.sqrt(),
        _ => (squares / values.len() as f32 + norm.epsilon).sqrt(),
    };
    math::multiply(values, size.recip());
    [mean, size.recip()]
}

/// Turns a row of the output's gradient into the input's, and adds its shares of the gradients of
/// the gain and the bias to `sums`. The row of `inputs` is used up.
#[inline(always)]
fn backward(
    inputs: &mut [f32],
    grads: &mut [f32],
    statistics: &[Statistics],
    gain: &[f32],
    sums: &mut [f32],
    norm: Norm,
) {
    let (gain_sums, bias_sums) = sums.split_at_mut(gain.len());
    math::add(bias_sums, grads);
    let size = gain.len() / norm.groups;
    let groups = inputs.chunks_exact_mut(size).zip(grads.chunks_exact_mut(size));
    let parameters = gain.chunks_exact(size).zip(gain_sums.chunks_exact_mut(size));
    for (((units, grads), (gain, sums)), &[mean, factor]) in groups.zip(parameters).zip(statistics)
    {
        for unit in units.iter_mut() {
            *unit = (*unit - mean) * factor;
        }
        // The factor falls by `factor · pull · u` for each unit that a standardised value `u` gains. Below
        // epsilon, a length is a constant.
        let pull = match norm.standard {
            Standard::Length => f32::from(factor < norm.epsilon.recip()),
            _ => (size as f32).recip(),
        };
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
    fn normalize_rows(
        x: FlexTensor,
        gain: FlexTensor,
        bias: Optional<Self>,
        norm: Norm,
    ) -> (FlexTensor, FlexTensor) {
        let gain = to_vec(gain);
        let bias = bias.get().map_or_else(|| vec![0.0; gain.len()], to_vec);
        let mut statistics = empty([2 * x.layout().shape()[0] * norm.groups].into(), DType::F32);
        let (mut output, x) = (empty_like(&x, x.dtype()), dense(x));
        let (x, width) = (Floats::of(&x), gain.len());
        by_rows(
            [Rows::write(&mut output, width), Rows::write(&mut statistics, 2 * norm.groups)],
            #[inline(always)]
            |row, [values, statistics], _| {
                x.widen(row * width, values);
                let groups = values.chunks_exact_mut(width / norm.groups);
                for (group, statistics) in groups.zip(statistics.as_chunks_mut().0) {
                    *statistics = standardize(group, norm);
                }
                for ((value, gain), bias) in values.iter_mut().zip(&gain).zip(&bias) {
                    *value = *value * gain + bias;
                }
            },
        );
        (output, statistics)
    }

    fn normalize_rows_gradient(
        x: FlexTensor,
        gain: FlexTensor,
        statistics: FlexTensor,
        grad: FlexTensor,
        skipped: Optional<Self>,
        norm: Norm,
    ) -> (FlexTensor, FlexTensor, FlexTensor) {
        let (dtype, gain, skipped) = (gain.dtype(), to_vec(gain), skipped.get().map(dense));
        let (mut grad_x, x, grad) = (empty_like(&x, x.dtype()), dense(x), dense(grad));
        let (x, grad, width) = (Floats::of(&x), Floats::of(&grad), gain.len());
        let statistics: &[Statistics] =
            statistics.as_slice().expect("they are dense FP32").as_chunks().0;
        let band_sums = |(band, mut output): (usize, FloatsMut)| {
            let [mut inputs, mut grads, mut sums] = [1, 1, 2].map(|rows| vec![0.0; rows * width]);
            for (row, start) in (band * BAND..).zip((0..output.len()).step_by(width)) {
                x.widen(row * width, &mut inputs);
                grad.widen(row * width, &mut grads);
                vectorized(
                    #[inline(always)]
                    || {
                        let statistics = &statistics[row * norm.groups..];
                        backward(&mut inputs, &mut grads, statistics, &gain, &mut sums, norm);
                        if let Some(skipped) = &skipped {
                            Floats::of(skipped).widen(row * width, &mut inputs);
                            math::add(&mut grads, &inputs);
                        }
                    },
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
