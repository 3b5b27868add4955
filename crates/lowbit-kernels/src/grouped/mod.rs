//! Grouped-query attention's keys and values, handed to each head that shares them.

#[cfg(feature = "cubecl")]
mod cube;
mod host;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{Shape, Tensor};

use crate::Heads;
use crate::autodiff::{raw, with_backward};

/// As many rows as `other` has, each of `heads`.
fn rows_of(heads: Heads, other: &Shape) -> Shape {
    [other[0], heads.width()].into()
}

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait GroupedKernels: Backend {
    #[fusion(dtype = qkv, shape = rows_of(heads.ungrouped(), qkv))]
    fn spread_groups(qkv: FloatTensor<Self>, heads: Heads) -> FloatTensor<Self>;

    #[fusion(dtype = grad, shape = rows_of(*heads, grad))]
    fn sum_groups(grad: FloatTensor<Self>, heads: Heads) -> FloatTensor<Self>;
}

/// Turns rows of `heads` into rows of [`Heads::ungrouped`], for a layer that goes on to give each
/// query a different key. The gradients of the copies are summed in FP32.
pub fn ungroup_heads(qkv: Tensor<2>, heads: Heads) -> Tensor<2> {
    assert_eq!(qkv.dims()[1], heads.width(), "a row is not {heads:?}");
    if heads.sharing() == 1 {
        return qkv;
    }
    let output = Tensor::from_dispatch(Dispatch::spread_groups(raw(qkv.clone()), heads));
    with_backward(output, [qkv.into_dispatch()], move |grad| {
        [Dispatch::sum_groups(raw(grad), heads)]
    })
}
