//! Threads take tiles of the output. Each widens its operands a block at a time, so that no FP32
//! copy of a whole operand exists and the sums do not depend on the number of threads.

use burn::backend::Flex;
use burn::tensor::{DType, Shape};
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{MatmulKernels, product_shape};
use crate::host::product::{Product, Start};
use crate::host::{
    Floats, FloatsMut, Matrix, MatrixMut, dense, empty, math, ranges, row_length, to_vec,
    with_dense_runs,
};
use crate::optional::Optional;
use crate::reduce::ReduceKernels;

/// A sum is cut into segments no shorter than this.
const SEGMENT: usize = 4096;
/// The most partial sums that the segments of one product hold together.
const PARTIAL_SUMS: usize = 1 << 20;

impl MatmulKernels for Flex {
    fn product(lhs: FlexTensor, rhs: FlexTensor, dtype: DType) -> FlexTensor {
        let shape = product_shape(lhs.layout().shape(), rhs.layout().shape());
        multiply(empty(shape, dtype), lhs, rhs, Start::ZERO)
    }

    fn product_plus(
        lhs: FlexTensor,
        rhs: FlexTensor,
        bias: Optional<Self>,
        addend: Optional<Self>,
    ) -> FlexTensor {
        let shape = product_shape(lhs.layout().shape(), rhs.layout().shape());
        let (bias, addend) = (bias.get().map(to_vec), addend.get().map(dense));
        let addend = match addend {
            Some(sums) if bias.is_none() && sums.is_unique() => {
                return Self::add_product(sums, lhs, rhs);
            }
            shared => shared,
        };
        let addend = addend.as_ref().map(|it| Matrix::new(Floats::of(it), shape[1].max(1)));
        multiply(
            empty(shape, lhs.dtype()),
            lhs,
            rhs,
            Start::Terms { bias: bias.as_deref(), addend },
        )
    }

    fn parameter_gradients(grad: FlexTensor, x: FlexTensor) -> (FlexTensor, FlexTensor) {
        let dtype = grad.dtype();
        let sums = Self::sum_columns(grad.clone(), dtype);
        (Self::product(grad.transpose(0, 1), x, dtype), sums)
    }

    fn add_product(total: FlexTensor, lhs: FlexTensor, rhs: FlexTensor) -> FlexTensor {
        multiply(dense(total), lhs, rhs, Start::Output)
    }
}

/// Fills the leading rows of each matrix of `output`, as many as `lhs` has.
fn multiply(mut output: FlexTensor, lhs: FlexTensor, rhs: FlexTensor, start: Start) -> FlexTensor {
    let height = |tensor: &FlexTensor| {
        let shape = tensor.layout().shape();
        shape[shape.num_dims() - 2]
    };
    let (rows, stored_rows, columns) = (height(&lhs), height(&output), row_length(&output));
    if rows == 0 || output.layout().num_elements() == 0 {
        return output;
    }
    let (lhs, rhs) = (with_dense_runs(lhs), with_dense_runs(rhs));
    let matrices = FloatsMut::of(&mut output).chunks(stored_rows * columns).enumerate();
    let products = matrices.map(|(index, matrix)| Product {
        lhs: Matrix::in_batch(&lhs, index),
        rhs: Matrix::in_batch(&rhs, index),
        start,
        output: MatrixMut::new(matrix, columns).take_rows(rows),
    });
    run(products.collect());
    output
}

/// Runs products of one shape, which is not empty, in the way that suits it.
pub fn run(mut products: Vec<Product>) {
    let ([rows, columns], [_, depth]) = (products[0].output.shape(), products[0].lhs.shape());
    // By the shape alone: the segments change the order of the sums.
    let segments = (depth / SEGMENT).min(PARTIAL_SUMS / (rows * columns));
    if rows == 1 {
        Product::run_as_vectors(products);
    } else if products.len() == 1 && segments > 1 {
        run_in_segments(products.remove(0), segments);
    } else {
        Product::run_on_all_cores(products);
    }
}

/// A long sum with a small output, such as the loss head's input gradient in a narrow model, has
/// too few tiles to go round. Threads then take parts of the sum.
fn run_in_segments(product: Product, segments: usize) {
    let Product { lhs, rhs, start, mut output } = product;
    let ([rows, columns], [_, depth]) = (output.shape(), lhs.shape());
    let segments = ranges(depth, depth.div_ceil(segments));
    let mut partials = empty(Shape::new([segments.clone().count(), rows, columns]), DType::F32);
    let parts = segments.zip(FloatsMut::of(&mut partials).chunks(rows * columns));
    let parts = parts.map(|(steps, sums)| Product {
        lhs: lhs.columns(steps.clone()),
        rhs: rhs.rows(steps),
        start: Start::ZERO,
        output: MatrixMut::new(sums, columns),
    });
    Product::run_on_all_cores(parts.collect());

    let partials = partials.storage::<f32>();
    let outputs: Vec<_> = (0..rows).map(|_| output.take_rows(1)).collect();
    outputs.into_par_iter().enumerate().for_each(|(row, mut output)| {
        let mut sums = vec![0.0; columns];
        start.part(row..row + 1, 0..columns).load(&mut output, 0, &mut sums);
        for partial in partials.chunks_exact(rows * columns) {
            math::add(&mut sums, &partial[row * columns..]);
        }
        output.row(0).narrow(0, &sums);
    });
}
