use burn::backend::Flex;
use burn::tensor::DType;
use burn_flex::FlexTensor;

use super::ElementwiseKernels;
use crate::Dropout;
use crate::host::{Floats, Rows, STRIP, by_rows, dense, empty_like, math, row_length};

impl ElementwiseKernels for Flex {
    fn add_into(total: FlexTensor, x: FlexTensor) -> FlexTensor {
        let (mut total, x) = (dense(total), dense(x));
        let x = Floats::of(&x);
        by_rows(
            [Rows::update(&mut total, STRIP)],
            #[inline(always)]
            |strip, [total], addend| {
                x.widen(strip * STRIP, addend);
                math::add(total, addend);
            },
        );
        total
    }

    fn scale_to(x: FlexTensor, factor: FlexTensor, dtype: DType) -> FlexTensor {
        let factor = Floats::of(&dense(factor)).to_vec()[0];
        let (mut output, x) = (empty_like(&x, dtype), dense(x));
        let x = Floats::of(&x);
        by_rows(
            [Rows::write(&mut output, STRIP)],
            #[inline(always)]
            |strip, [output], _| {
                x.widen(strip * STRIP, output);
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
            |row, [values], _| dropout.apply(row, values),
        );
        x
    }
}
