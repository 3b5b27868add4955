use burn::tensor::DType;

use super::ElementwiseKernels;
use crate::Dropout;
use crate::cube::*;
use crate::random::cube::{Mask, mask};

#[cube(launch, address_type = "dynamic")]
fn add_kernel<T: Float, X: Float>(
    mut total: LinearViewMut<'_, T>,
    x: LinearView<'_, X>,
    #[define(T, X)] _types: [ElemType; 2],
) {
    if total.is_in_bounds(ABSOLUTE_POS) {
        let sum = f32::cast_from(total.read(ABSOLUTE_POS)) + f32::cast_from(x.read(ABSOLUTE_POS));
        total.write(ABSOLUTE_POS, T::cast_from(sum));
    }
}

#[cube(launch, address_type = "dynamic")]
fn scale_kernel<X: Float, O: Float>(
    x: LinearView<'_, X>,
    factor: LinearView<'_, f32>,
    mut output: LinearViewMut<'_, O>,
    #[define(X, O)] _types: [ElemType; 2],
) {
    if output.is_in_bounds(ABSOLUTE_POS) {
        let scaled = f32::cast_from(x.read(ABSOLUTE_POS)) * factor.read(0);
        output.write(ABSOLUTE_POS, O::cast_from(scaled));
    }
}

#[cube(launch, address_type = "dynamic")]
fn dropout_kernel<X: Float>(
    x: LinearView<'_, X>,
    mut output: LinearViewMut<'_, X>,
    width: usize,
    mask: Mask,
    #[define(X)] _type: ElemType,
) {
    if output.is_in_bounds(ABSOLUTE_POS) {
        let value = f32::cast_from(x.read(ABSOLUTE_POS));
        let masked = mask.apply(ABSOLUTE_POS / width, ABSOLUTE_POS % width, value);
        output.write(ABSOLUTE_POS, X::cast_from(masked));
    }
}

impl ElementwiseKernels for CubeBackend {
    fn add_into(total: CubeTensor, x: CubeTensor) -> CubeTensor {
        let total = exclusive(total);
        let grid = Grid::units(len(&x), &[&total, &x]);
        add_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&total),
            view(&x),
            [element(&total), element(&x)],
        );
        total
    }

    fn scale_to(x: CubeTensor, factor: CubeTensor, dtype: DType) -> CubeTensor {
        let output = empty_like(&x, dtype);
        let grid = Grid::units(len(&x), &[&x, &output]);
        scale_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&x),
            view(&factor),
            view(&output),
            [element(&x), element(&output)],
        );
        output
    }

    fn drop_out(x: CubeTensor, dropout: Dropout) -> CubeTensor {
        let output = empty_like(&x, x.dtype);
        let grid = Grid::units(len(&x), &[&x, &output]);
        dropout_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&x),
            view(&output),
            row_length(&x),
            mask(dropout),
            element(&x),
        );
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
