//! Quantising is a kernel of its own, since each operand is read many times. Rescaling is part of
//! the product.

mod encode;
mod product;
mod tiles;
mod transpose;

use burn::backend::ops::FloatTensorOps;
use burn::tensor::DType;

use super::{Int8Kernels, Optional, Term};
use crate::cube::*;
use product::{Task, Terms};
pub use tiles::Cores;

/// Up to this many rows, as in generating a token, a product is bound by reading the weights.
const FEW_ROWS: usize = 4;

impl Int8Kernels for CubeBackend {
    fn column_peaks(x: CubeTensor) -> CubeTensor {
        encode::column_peaks(x)
    }

    fn row_peaks(x: CubeTensor, gains: Optional<Self>, term: Term) -> CubeTensor {
        match gains.get() {
            None if goes_by_columns(&x, term) => {
                encode::column_peaks(Self::float_swap_dims(x, 0, 1))
            }
            gains => encode::row_peaks(x, gains, term),
        }
    }

    fn encode_rows(
        x: CubeTensor,
        gains: Optional<Self>,
        peaks: Optional<Self>,
        term: Term,
    ) -> (CubeTensor, CubeTensor) {
        match gains.get() {
            None if goes_by_columns(&x, term) => encode::by_columns(x, peaks.get(), term),
            gains => encode::by_rows(x, [gains, peaks.get()], term),
        }
    }

    fn transpose_codes(words: CubeTensor, columns: usize) -> CubeTensor {
        transpose::transpose(words, columns)
    }

    fn decode_columns(
        words: CubeTensor,
        scales: CubeTensor,
        columns: CubeTensor,
        dtype: DType,
    ) -> CubeTensor {
        encode::decode(words, scales, columns, dtype)
    }

    fn integer_product(lhs: CubeTensor, rhs: CubeTensor) -> CubeTensor {
        multiply(Cores::of(&lhs.client), Task::new([lhs, rhs], None, DType::I32))
    }

    fn rescaled_product(
        lhs: CubeTensor,
        rhs: CubeTensor,
        lhs_scales: CubeTensor,
        rhs_scales: CubeTensor,
        bias: Optional<Self>,
        addend: Optional<Self>,
        dtype: DType,
    ) -> CubeTensor {
        let scales = [lhs_scales, rhs_scales];
        let terms = Terms { scales, bias: bias.get(), addend: addend.get() };
        multiply(Cores::of(&lhs.client), Task::new([lhs, rhs], Some(terms), dtype))
    }
}

fn goes_by_columns(x: &CubeTensor, term: Term) -> bool {
    matches!(x.meta.strides()[..], [1, across] if across > 1) && term.suits_columns()
}

fn multiply(cores: Option<Cores>, task: Task) -> CubeTensor {
    match cores.filter(|_| task.output.meta.shape()[0] > FEW_ROWS) {
        Some(cores) => tiles::launch(cores, &task),
        None => product::launch(&task),
    }
    task.output
}

/// A layer's products: with all their terms, with none, and with no scales.
#[cfg(all(test, feature = "cuda"))]
fn try_on(gpu: &crate::ptx::Gpu, cores: Option<Cores>) {
    let operands = || [8192, 3072].map(|rows| gpu.tensor([rows, 192], DType::I32));
    let scales = || [8192, 3072].map(|rows| gpu.tensor([rows], DType::F32));
    let (bias, addend) = (gpu.floats([3072]), gpu.tensor([8192, 3072], DType::F32));
    let variants = [
        (Some(Terms { scales: scales(), bias: Some(bias), addend: Some(addend) }), gpu.dtype),
        (Some(Terms { scales: scales(), bias: None, addend: None }), DType::F16),
        (None, DType::I32),
    ];
    for (terms, dtype) in gpu.share(variants) {
        multiply(cores, Task::new(operands(), terms, dtype));
    }
}
