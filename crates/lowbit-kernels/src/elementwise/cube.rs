use burn::tensor::DType;

use super::ElementwiseKernels;
use crate::Dropout;
use crate::cube::*;
use crate::random::cube::{Mask, mask};

#[cube(launch, address_type = "dynamic")]
fn add_kernel<T: Float, X: Float, N: Size>(
    total: LinearView<'_, Vector<T, N>>,
    x: LinearView<'_, Vector<X, N>>,
    mut output: LinearViewMut<'_, Vector<T, N>>,
    #[define(T, X)] _types: [ElemType; 2],
) {
    if output.is_in_bounds(ABSOLUTE_POS) {
        let sum = widen(total.read(ABSOLUTE_POS)) + widen(x.read(ABSOLUTE_POS));
        output.write(ABSOLUTE_POS, Vector::cast_from(sum));
    }
}

#[cube(launch, address_type = "dynamic")]
fn scale_kernel<X: Float, O: Float, N: Size>(
    x: LinearView<'_, Vector<X, N>>,
    factor: LinearView<'_, f32>,
    mut output: LinearViewMut<'_, Vector<O, N>>,
    #[define(X, O)] _types: [ElemType; 2],
) {
    if output.is_in_bounds(ABSOLUTE_POS) {
        let scaled = widen(x.read(ABSOLUTE_POS)) * Vector::new(factor.read(0));
        output.write(ABSOLUTE_POS, Vector::cast_from(scaled));
    }
}

#[cube(launch, address_type = "dynamic")]
fn dropout_kernel<X: Float, N: Size>(
    x: LinearView<'_, Vector<X, N>>,
    mut output: LinearViewMut<'_, Vector<X, N>>,
    vectors_per_row: usize,
    mask: Mask,
    #[define(X)] _type: ElemType,
) {
    if output.is_in_bounds(ABSOLUTE_POS) {
        let (row, vector) = (ABSOLUTE_POS / vectors_per_row, ABSOLUTE_POS % vectors_per_row);
        let mut values = widen(x.read(ABSOLUTE_POS));
        #[unroll]
        for element in 0..N::value() {
            let column = vector * N::value() + element;
            values.insert(element, mask.apply(row, column, values.extract(element)));
        }
        output.write(ABSOLUTE_POS, Vector::cast_from(values));
    }
}

impl ElementwiseKernels for CubeBackend {
    fn add_into(total: CubeTensor, x: CubeTensor) -> CubeTensor {
        let in_place = total.can_mut() && total.is_nonoverlapping();
        let output = if in_place { total.clone() } else { empty_like(&total, total.dtype) };
        let width = vector_width(&[&total, &x]);
        let grid = Grid::units(len(&x) / width, &[&total, &x]);
        launch!(add_kernel[grid](
            width,
            view(&total),
            view(&x),
            if in_place { total.as_linear_view_alias(0) } else { view(&output) },
            [element(&total), element(&x)],
        ));
        output
    }

    fn scale_to(x: CubeTensor, factor: CubeTensor, dtype: DType) -> CubeTensor {
        let (output, width) = (empty_like(&x, dtype), vector_width(&[&x]));
        let grid = Grid::units(len(&x) / width, &[&x, &output]);
        launch!(scale_kernel[grid](
            width,
            view(&x),
            view(&factor),
            view(&output),
            [element(&x), element(&output)],
        ));
        output
    }

    fn drop_out(x: CubeTensor, dropout: Dropout) -> CubeTensor {
        let (output, width) = (empty_like(&x, x.dtype), vector_width(&[&x]));
        let grid = Grid::units(len(&x) / width, &[&x, &output]);
        launch!(dropout_kernel[grid](
            width,
            view(&x),
            view(&output),
            row_length(&x) / width,
            mask(dropout),
            element(&x),
        ));
        output
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let x = || gpu.floats([8192, 768]);
    for dtype in [gpu.dtype, DType::F32] {
        CubeBackend::add_into(gpu.tensor([8192, 768], dtype), x());
        CubeBackend::scale_to(x(), gpu.tensor([1], DType::F32), dtype);
    }
    CubeBackend::drop_out(x(), Dropout::new(0.1, crate::RandomKey::new(0)));
});
