//! Sums, conversions and dropout. Flex does these on one core, one FP16 value at a time.

#[cfg(feature = "cubecl")]
mod cube;
mod host;

#[cfg(feature = "cubecl")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{DType, Tensor};

use crate::Dropout;
use crate::autodiff::{raw, with_backward};

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
pub(crate) trait ElementwiseKernels: Backend {
    #[fusion(dtype = total, shape = total)]
    fn add_into(total: FloatTensor<Self>, x: FloatTensor<Self>) -> FloatTensor<Self>;

    #[fusion(meta = |x, _, dtype| TensorSpec::new(x.shape.clone(), *dtype))]
    fn scale_to(x: FloatTensor<Self>, factor: FloatTensor<Self>, dtype: DType)
    -> FloatTensor<Self>;

    #[fusion(dtype = x, shape = x)]
    fn drop_out(x: FloatTensor<Self>, dropout: Dropout) -> FloatTensor<Self>;
}

/// Adds `x` to `total` in place. Their types may differ. Not differentiable.
pub fn accumulate<const D: usize>(total: Tensor<D>, x: Tensor<D>) -> Tensor<D> {
    assert_eq!(total.shape(), x.shape(), "summands have one shape");
    Tensor::from_dispatch(Dispatch::add_into(raw(total), raw(x)))
}

/// `a + b`, for tensors of one shape and type.
pub fn add<const D: usize>(a: Tensor<D>, b: Tensor<D>) -> Tensor<D> {
    assert_eq!(a.dtype(), b.dtype(), "summands have one type");
    let sum = accumulate(a.clone(), b.clone());
    with_backward(sum, [a.into_dispatch(), b.into_dispatch()], |grad| {
        [raw(grad.clone()), raw(grad)]
    })
}

/// `x` times the one FP32 value in `factor`, as a tensor of `dtype`.
pub(crate) fn scale<const D: usize>(x: Tensor<D>, factor: Tensor<1>, dtype: DType) -> Tensor<D> {
    Tensor::from_dispatch(Dispatch::scale_to(raw(x), raw(factor), dtype))
}

/// `x` as a tensor of `dtype`. Not differentiable.
pub fn convert<const D: usize>(x: Tensor<D>, dtype: DType) -> Tensor<D> {
    let x = x.inner();
    if x.dtype() == dtype {
        return x;
    }
    let one = Tensor::ones([1], (&x.device(), DType::F32));
    scale(x, one, dtype)
}

/// `x` with zeros after it, up to `len` elements.
pub fn padded(x: Tensor<1>, len: usize) -> Tensor<1> {
    match len - x.dims()[0] {
        0 => x,
        missing => {
            let zeros = Tensor::zeros([missing], (&x.device(), x.dtype()));
            Tensor::cat(vec![x, zeros], 0)
        }
    }
}

/// Applies a dropout mask to `[rows, columns]`.
pub fn dropout(x: Tensor<2>, dropout: Dropout) -> Tensor<2> {
    if !dropout.is_active() {
        return x;
    }
    let output = Tensor::from_dispatch(Dispatch::drop_out(raw(x.clone()), dropout));
    with_backward(output, [x.into_dispatch()], move |grad| [Dispatch::drop_out(raw(grad), dropout)])
}
