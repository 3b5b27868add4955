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

use crate::autodiff::raw;

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait MatmulKernels: Backend {
    #[fusion(meta = |lhs, rhs, dtype| TensorSpec::new(product_shape(&lhs.shape, &rhs.shape), *dtype))]
    fn product(lhs: FloatTensor<Self>, rhs: FloatTensor<Self>, dtype: DType) -> FloatTensor<Self>;

    #[fusion(dtype = lhs, shape = product_shape(lhs, rhs))]
    fn product_with_bias(
        lhs: FloatTensor<Self>,
        rhs: FloatTensor<Self>,
        bias: FloatTensor<Self>,
    ) -> FloatTensor<Self>;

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

/// `lhs × rhs`, with `bias` added to every row.
pub(crate) fn matmul_bias(lhs: Tensor<2>, rhs: Tensor<2>, bias: Tensor<1>) -> Tensor<2> {
    check_operands(&lhs, &rhs);
    assert_eq!(bias.dims(), [rhs.dims()[1]], "a bias has one value per column");
    invariant::product(lhs, &rhs, Some(&bias), rhs.dtype(), |lhs| {
        let [lhs, rhs, bias] = [raw(lhs), raw(rhs.clone()), raw(bias.clone())];
        Tensor::from_dispatch(Dispatch::product_with_bias(lhs, rhs, bias))
    })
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
