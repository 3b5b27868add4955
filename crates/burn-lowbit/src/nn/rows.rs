//! The kernels take matrices, so all of a tensor's dimensions but the last count as its rows.

use burn::tensor::Tensor;

pub fn as_rows<const D: usize>(x: Tensor<D>) -> Tensor<2> {
    let dims = x.dims();
    reshaped(x, [dims[..D - 1].iter().product(), dims[D - 1]])
}

/// Applies `layer` to the rows of `x`.
pub fn over_rows<const D: usize>(
    x: Tensor<D>,
    layer: impl FnOnce(Tensor<2>) -> Tensor<2>,
) -> Tensor<D> {
    let mut dims = x.dims();
    let output = layer(as_rows(x));
    dims[D - 1] = output.dims()[1];
    reshaped(output, dims)
}

/// A matrix that stays one costs no node in the graph.
pub fn reshaped<const D: usize, const E: usize>(x: Tensor<D>, dims: [usize; E]) -> Tensor<E> {
    if D == E { Tensor::from_dispatch(x.into_dispatch()) } else { x.reshape(dims) }
}
