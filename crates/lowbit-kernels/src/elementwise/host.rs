use burn::backend::Flex;
use burn::tensor::DType;
use burn_flex::FlexTensor;

use super::ElementwiseKernels;
use crate::Dropout;
use crate::host::{CHUNK, Floats, Rows, by_rows, dense, empty_like, math, row_length, to_vec};

impl ElementwiseKernels for Flex {
    fn add_into(total: FlexTensor, x: FlexTensor) -> FlexTensor {
        let (mut total, x) = (dense(total), dense(x));
        let x = Floats::of(&x);
        by_rows(
            [Rows::update(&mut total, CHUNK)],
            #[inline(always)]
            |chunk, [total], addend| {
                x.widen(chunk * CHUNK, addend);
                math::add(total, addend);
            },
        );
        total
    }

    fn scale_to(x: FlexTensor, factor: FlexTensor, dtype: DType) -> FlexTensor {
        let factor = to_vec(factor)[0];
        let (mut output, x) = (empty_like(&x, dtype), dense(x));
        let x = Floats::of(&x);
        by_rows(
            [Rows::write(&mut output, CHUNK)],
            #[inline(always)]
            |chunk, [output], _| {
                x.widen(chunk * CHUNK, output);
                math::multiply(output, factor);
            },
        );
        output
    }

    fn drop_out(x: FlexTensor, dropout: Dropout) -> FlexTensor {
        let (width, mut x) = (row_length(&x), dense(x));
        by_rows(
            [Rows::update(&mut x, width)],
            #[inline(always)]
            |row, [values], _| dropout.apply(row, 0, values),
        );
        x
    }
}
