//! Matrix products that accumulate in FP32 and round once, to a type of the caller's choice.

#[cfg(feature = "cubecl")]
mod cube;
#[cfg(feature = "cuda")]
mod cublas;
pub(crate) mod host;
mod invariant;
#[cfg(feature = "cuda")]
mod strided;

#[cfg(feature = "cubecl")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{DType, Shape, Tensor};

use crate::Addends;
use crate::autodiff::raw;
use crate::invariance::is_batch_invariant;
use crate::optional::{Optional, optional};

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait MatmulKernels: Backend {
    #[fusion(meta = |lhs, rhs, dtype| TensorSpec::new(product_shape(&lhs.shape, &rhs.shape), *dtype))]
    fn product(lhs: FloatTensor<Self>, rhs: FloatTensor<Self>, dtype: DType) -> FloatTensor<Self>;

    /// Without a bias, it takes the place of an addend that nothing else refers to.
    #[fusion(meta = |lhs, rhs, _, _| TensorSpec::new(product_shape(&lhs.shape, &rhs.shape), lhs.dtype))]
    fn product_plus(
        lhs: FloatTensor<Self>,
        rhs: FloatTensor<Self>,
        #[extension_type] bias: Optional<Self>,
        #[extension_type] addend: Optional<Self>,
    ) -> FloatTensor<Self>;

    /// `gradᵀ × x`, and the sum down each column of `grad`.
    #[fusion(meta = |grad, x| (
        TensorSpec::new([grad.shape[1], x.shape[1]].into(), grad.dtype),
        TensorSpec::new([grad.shape[1]].into(), grad.dtype),
    ))]
    fn parameter_gradients(
        grad: FloatTensor<Self>,
        x: FloatTensor<Self>,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);

    #[fusion(dtype = total, shape = total)]
    fn add_product(
        total: FloatTensor<Self>,
        lhs: FloatTensor<Self>,
        rhs: FloatTensor<Self>,
    ) -> FloatTensor<Self>;
}

fn product_shape(lhs: &Shape, rhs: &Shape) -> Shape {
    let last = lhs.num_dims() - 1;
    let mut shape = lhs.clone();
    shape[last] = rhs[last];
    shape
}

fn check_operands<const D: usize>(lhs: &Tensor<D>, rhs: &Tensor<D>) {
    const { assert!(D >= 2) };
    let (left, right) = (lhs.dims(), rhs.dims());
    assert!(
        left[..D - 2] == right[..D - 2] && left[D - 1] == right[D - 2],
        "cannot multiply {left:?} by {right:?}"
    );
    assert_eq!(lhs.dtype(), rhs.dtype(), "a product's operands have one type");
}

/// `[.., m, k] × [.., k, n]` as a tensor of `dtype`. Not differentiable.
///
/// Burn's own `matmul` returns its input type, which cannot hold attention scores, and on Flex it
/// rounds partial sums to FP16.
pub fn matmul<const D: usize>(lhs: Tensor<D>, rhs: Tensor<D>, dtype: DType) -> Tensor<D> {
    check_operands(&lhs, &rhs);
    invariant::product(lhs, &rhs, None, dtype, |lhs| {
        Tensor::from_dispatch(Dispatch::product(raw(lhs), raw(rhs.clone()), dtype))
    })
}

/// `lhs × rhs` plus any `addends`, with which `dtype` is that of the operands.
pub(crate) fn matmul_plus(
    lhs: Tensor<2>,
    rhs: Tensor<2>,
    addends: Addends,
    dtype: DType,
) -> Tensor<2> {
    if addends.is_empty() {
        return matmul(lhs, rhs, dtype);
    }
    check_operands(&lhs, &rhs);
    assert_eq!(lhs.dtype(), dtype, "a product with addends keeps its operands' type");
    let take = |lhs, bias, matrix| {
        let (bias, matrix) = (optional::<1>(bias), optional::<2>(matrix));
        Tensor::from_dispatch(Dispatch::product_plus(raw(lhs), raw(rhs.clone()), bias, matrix))
    };
    if !is_batch_invariant() {
        return take(lhs, addends.bias, addends.matrix);
    }
    addends.after(|bias| {
        invariant::product(lhs, &rhs, bias.as_ref(), dtype, |lhs| take(lhs, bias.clone(), None))
    })
}

/// Those of a linear layer, from its output's gradient and its input.
pub(crate) fn weight_and_bias_gradients(grad: Tensor<2>, x: Tensor<2>) -> (Tensor<2>, Tensor<1>) {
    let (weight, bias) = Dispatch::parameter_gradients(raw(grad), raw(x));
    (Tensor::from_dispatch(weight), Tensor::from_dispatch(bias))
}

/// Adds `lhs × rhs` to `total` in place. Where `total` has more rows than the product, the
/// leading ones receive it. Not differentiable.
pub fn matmul_accumulate<const D: usize>(
    total: Tensor<D>,
    lhs: Tensor<D>,
    rhs: Tensor<D>,
) -> Tensor<D> {
    check_operands(&lhs, &rhs);
    let mut fitted = product_shape(&lhs.shape(), &rhs.shape());
    fitted[D - 2] = fitted[D - 2].max(total.dims()[D - 2]);
    assert_eq!(total.shape(), fitted, "the product does not fit the total");
    Tensor::from_dispatch(Dispatch::add_product(raw(total), raw(lhs), raw(rhs)))
}

/// `lhs × rhs` in FP32, added to any `sums`.
pub(crate) fn add_product(sums: Option<Tensor<2>>, lhs: Tensor<2>, rhs: Tensor<2>) -> Tensor<2> {
    match sums {
        Some(sums) => matmul_accumulate(sums, lhs, rhs),
        None => matmul(lhs, rhs, DType::F32),
    }
}
