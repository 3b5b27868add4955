//! A linear layer over frozen INT8 weights, after Dettmers et al., "LLM.int8()".

use burn::backend::Dispatch;
use burn::tensor::{DType, Tensor};

use super::host::picked;
use super::{Int8Kernels, Int8Matrix, Term};
use crate::autodiff::{is_tracked, raw, with_partial_backward};
use crate::{Addends, Operand, accumulate, column_sums, convert, matmul};

/// x · weightᵀ + addends, for `x` of `[rows, in]` and `weight` of `[out, in]`.
///
/// Values of `x` whose magnitude reaches `outlier_threshold` are multiplied as floats, so that they
/// do not coarsen their rows' scales. The paper takes their whole columns, which makes each row's
/// result depend on the others. Finding them waits for the device. The input's gradient is a
/// product of floats too, and nothing of `x` is kept for it.
///
/// # Panics
/// If `x` is empty or has more than [`MAX_INT8_DEPTH`](super::MAX_INT8_DEPTH) columns, or the weight is
/// not stored in INT8.
pub fn frozen_linear(
    x: Tensor<2>,
    weight: impl Into<Operand>,
    addends: impl Into<Addends>,
    outlier_threshold: Option<f32>,
) -> Tensor<2> {
    let (values, dtype, operand) = (x.clone().inner(), x.dtype(), weight.into());
    let weight = operand.int8().expect("it is stored in INT8");
    assert_eq!(x.dims()[1], weight.dims()[1], "a layer's input is as wide as its weight");
    let addends: Addends = addends.into();
    addends.check([x.dims()[0], weight.dims()[0]], dtype);
    let Addends { bias, matrix } = addends.clone();
    let outliers = outlier_threshold.map(|it| (it, outlier_columns(&values, it)));
    let outliers = outliers.filter(|(_, columns)| !columns.is_empty());
    let term = outliers.as_ref().map_or(Term::Whole, |&(threshold, _)| Term::Below(threshold));
    let rest = Int8Matrix::encode(values.clone(), None, term, operand.sharers(1));
    let output = match (outliers, picked::suits(&values)) {
        // So that a row rounds alike whether or not its batch has outliers.
        (None, true) => addends.clone().after(|bias| rest.product(weight, bias, None, dtype)),
        (None, false) => rest.product(weight, bias, matrix, dtype),
        (Some((threshold, columns)), true) => addends
            .clone()
            .after(|bias| picked::product(values, &rest, threshold, &columns, weight, bias)),
        (Some((threshold, columns)), false) => {
            let in_floats = outlier_product(values, &columns, threshold, weight);
            rest.product(weight, bias, Some(matrix.into_iter().fold(in_floats, accumulate)), dtype)
        }
    };

    let (tracks_x, ([trains_bias, tracks_matrix], [bias, matrix])) =
        (is_tracked(&x), addends.into_inputs(&output));
    let weight = tracks_x.then(|| operand.kept());
    with_partial_backward(output, [x.into_dispatch(), bias, matrix], move |grad| {
        [
            weight.map(|weight| {
                raw(weight().pull_back_plus(grad.clone(), Addends::default(), dtype))
            }),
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
