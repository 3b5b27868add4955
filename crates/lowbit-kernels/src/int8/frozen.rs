//! A linear layer over frozen INT8 weights, after Dettmers et al., "LLM.int8()".

use burn::backend::Dispatch;
use burn::tensor::{DType, Tensor};

use super::host::picked;
use super::{Int8Kernels, Int8Matrix};
use crate::autodiff::{is_tracked, raw, with_partial_backward};
use crate::{Addends, Coded, accumulate, column_sums, convert, matmul};

/// x · weightᵀ + addends, for `x` of `[rows, in]` and `weight` of `[out, in]`.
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
    addends: impl Into<Addends>,
    outlier_threshold: Option<f32>,
) -> Tensor<2> {
    let (values, dtype) = (x.clone().inner(), x.dtype());
    assert_eq!(x.dims()[1], weight.dims()[1], "a layer's input is as wide as its weight");
    let addends: Addends = addends.into();
    addends.check([x.dims()[0], weight.dims()[0]], dtype);
    let Addends { bias, matrix } = addends.clone();
    let outliers = outlier_threshold.map(|it| (it, outlier_columns(&values, it)));
    let output = match outliers.filter(|(_, columns)| !columns.is_empty()) {
        // So that a row rounds alike whether or not its batch has outliers.
        None if picked::suits(&values) => addends
            .clone()
            .after(|bias| Int8Matrix::quantize(values).product(weight, bias, None, dtype)),
        None => Int8Matrix::quantize(values).product(weight, bias, matrix, dtype),
        Some((threshold, columns)) => {
            let rest = Int8Matrix::quantize_below(values.clone(), Some(threshold));
            if picked::suits(&values) {
                let product =
                    |bias| picked::product(values, &rest, threshold, &columns, weight, bias);
                addends.clone().after(product)
            } else {
                let in_floats = outlier_product(values, &columns, threshold, weight);
                rest.product(
                    weight,
                    bias,
                    Some(matrix.into_iter().fold(in_floats, accumulate)),
                    dtype,
                )
            }
        }
    };

    let (tracks_x, ([trains_bias, tracks_matrix], [bias, matrix])) =
        (is_tracked(&x), addends.into_inputs(&output));
    let weight = Coded::Int8(weight.clone());
    with_partial_backward(output, [x.into_dispatch(), bias, matrix], move |grad| {
        [
            tracks_x.then(|| raw(weight.pull_back(None, grad.clone(), dtype))),
            trains_bias.then(|| raw(column_sums(grad.clone(), dtype))),
            tracks_matrix.then(|| raw(grad)),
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
