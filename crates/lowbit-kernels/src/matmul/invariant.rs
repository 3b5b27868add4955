//! The products of [`batch_invariant`](crate::batch_invariant).

use burn::backend::Flex;
use burn::tensor::{DType, Tensor};
use burn_flex::FlexTensor;

use crate::autodiff::{primitive, raw};
use crate::host::product::{Product, Start};
use crate::host::{Floats, FloatsMut, Matrix, MatrixMut, dense, empty, ranges, row_length, to_vec};
use crate::invariance::is_batch_invariant;
use crate::is_gpu;

/// The rows of every product on a GPU. With tensor cores, so many take no longer than reading the
/// weights does.
const GPU_ROWS: usize = 64;

/// `lhs × rhs + bias` as a tensor of `dtype`. `any_way` works that out, from the `lhs` that it is
/// given, in the way that suits the shape.
pub fn product<const D: usize>(
    lhs: Tensor<D>,
    rhs: &Tensor<D>,
    bias: Option<&Tensor<1>>,
    dtype: DType,
    any_way: impl Fn(Tensor<D>) -> Tensor<D>,
) -> Tensor<D> {
    if !is_batch_invariant() || D > 2 || lhs.dims().contains(&0) || rhs.dims().contains(&0) {
        any_way(lhs)
    } else if let Ok(lhs) = lhs.clone().inner().try_into_primitive::<Flex>() {
        let columns = primitive::<Flex, _>(raw(rhs.clone().transpose()));
        let bias = bias.map(|bias| to_vec(primitive::<Flex, _>(raw(bias.clone()))));
        Tensor::from_primitive::<Flex>(on_host(lhs, columns, bias.as_deref(), dtype))
    } else if is_gpu(&lhs.device()) {
        in_equal_blocks(lhs.inner(), any_way)
    } else {
        // A software device has one plain kernel for all shapes.
        any_way(lhs)
    }
}

fn on_host(lhs: FlexTensor, columns: FlexTensor, bias: Option<&[f32]>, dtype: DType) -> FlexTensor {
    let operands = [lhs, columns].map(dense);
    let [lhs, columns] = operands.each_ref().map(|it| Matrix::new(Floats::of(it), row_length(it)));
    let shape = [lhs.shape()[0], columns.shape()[0]];
    let mut result = empty(shape.into(), dtype);
    let output = MatrixMut::new(FloatsMut::of(&mut result), shape[1]);
    let start = Start::bias(bias);
    Product { lhs, rhs: columns.transposed(), start, output }.run_as_dots();
    result
}

fn in_equal_blocks<const D: usize>(
    lhs: Tensor<D>,
    multiply: impl Fn(Tensor<D>) -> Tensor<D>,
) -> Tensor<D> {
    let (mut dims, rows) = (lhs.dims(), lhs.dims()[0]);
    dims[0] = GPU_ROWS;
    let mut blocks: Vec<_> = ranges(rows, GPU_ROWS)
        .map(|block| {
            // Always a new tensor: the library also chooses by strides and alignment.
            let padded = Tensor::zeros(dims, (&lhs.device(), lhs.dtype()));
            let filled = 0..block.len();
            multiply(padded.slice_assign(filled.clone(), lhs.clone().slice(block))).slice(filled)
        })
        .collect();
    if blocks.len() == 1 { blocks.remove(0) } else { Tensor::cat(blocks, 0) }
}
