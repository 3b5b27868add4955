//! A linear layer over frozen INT8 weights, after Dettmers et al., "LLM.int8()".

use burn::backend::Dispatch;
use burn::tensor::{DType, Tensor};

use super::host::picked;
use super::{Int8Kernels, Int8Matrix};
use crate::autodiff::{is_tracked, raw, with_partial_backward};
use crate::{Coded, column_sums, convert, matmul};

/// x · weightᵀ + bias, for `x` of `[rows, in]` and `weight` of `[out, in]`.
///
/// Values of `x` whose magnitude reaches `outlier_threshold` are multiplied as floats, so that they
/// do not coarsen their rows' scales. The paper takes their whole columns, which makes each row's
/// result depend on the others. Finding them waits for the device. The input's gradient is a
/// product of floats too, and nothing of `x` is kept for it.
///
/// # Panics
/// If `x` is empty, or has more than [`MAX_INT8_DEPTH`](super::MAX_INT8_DEPTH) columns.
pub fn frozen_linear(
    x: Tensor<2>,
    weight: &Int8Matrix,
    bias: Option<Tensor<1>>,
    outlier_threshold: Option<f32>,
) -> Tensor<2> {
    let (values, dtype) = (x.clone().inner(), x.dtype());
    assert_eq!(x.dims()[1], weight.dims()[1], "a layer's input is as wide as its weight");
    let outliers = outlier_threshold.map(|it| (it, outlier_columns(&values, it)));
    let output = match outliers.filter(|(_, columns)| !columns.is_empty()) {
        None => Int8Matrix::quantize(values).product(weight, bias.clone(), None, dtype),
        Some((threshold, columns)) => {
            let rest = Int8Matrix::quantize_below(values.clone(), Some(threshold));
            if picked::suits(&values) {
                picked::product(values, &rest, threshold, &columns, weight, bias.clone())
            } else {
                let in_floats = outlier_product(values, &columns, threshold, weight);
                rest.product(weight, bias.clone(), Some(in_floats), dtype)
            }
        }
    };

    let wanted = [is_tracked(&x), bias.as_ref().is_some_and(is_tracked)];
    let bias = bias.map_or_else(|| raw(output.clone()), Tensor::into_dispatch);
    let weight = Coded::Int8(weight.clone());
    with_partial_backward(output, [x.into_dispatch(), bias], move |grad| {
        [
            wanted[0].then(|| raw(weight.pull_back(None, grad.clone(), dtype))),
            wanted[1].then(|| raw(column_sums(grad, dtype))),
        ]
    })
}

/// The columns of `x` that hold an outlier.
fn outlier_columns(x: &Tensor<2>, threshold: f32) -> Vec<usize> {
    let peaks = Tensor::<1>::from_dispatch(Dispatch::column_peaks(raw(x.clone()))).into_data();
    let is_outlier = |&(_, peak): &(usize, f32)| peak >= threshold || peak.is_nan();
    peaks.iter().enumerate().filter(is_outlier).map(|(column, _)| column).collect()
}

/// The outliers of `x`, which lie in `columns`, times weightᵀ, in FP32.
fn outlier_product(
    x: Tensor<2>,
    columns: &[usize],
    threshold: f32,
    weight: &Int8Matrix,
) -> Tensor<2> {
    let (columns, dtype) = (weight.indices(columns.iter().copied()), x.dtype());
    let picked = x.select(1, columns.clone());
    // In FP32, as the codes' kernel compares them: a rounded threshold would count a value twice.
    let is_coded = convert(picked.clone(), DType::F32).abs().lower_elem(threshold);
    matmul(picked.mask_fill(is_coded, 0.0), weight.decode(columns, dtype).transpose(), DType::F32)
}
