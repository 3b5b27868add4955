//! INT8 products with a weight that is stored as codes.

use burn::tensor::{DType, Tensor};
use burn_lowbit::Int8Matrix;
use burn_lowbit::nn::{Coded, Operand};
use lowbit_kernels::{Arithmetic, LinearProduct};

use crate::support::*;

on_every_backend!(both_products_take_the_codes_as_they_are_and_bear_outliers);

fn both_products_take_the_codes_as_they_are_and_bear_outliers(target: &Target) {
    let device = &target.device;
    for (dtype, [tokens, outputs, inputs]) in
        [(DType::F32, [5, 70, 131]), (DType::F16, [3, 128, 64])]
    {
        // Rows of very different scales, which the input's gradient sums across.
        let size = |i: usize| 0.25f32.powi((i / inputs % 4) as i32);
        let weight: Vec<_> =
            noise(outputs * inputs, 0).iter().enumerate().map(|(i, x)| x * size(i)).collect();
        let codes = Int8Matrix::quantize(tensor(&weight, [outputs, inputs], DType::F32, device));
        let weight = values(&codes.dequantize(DType::F32));
        let operand =
            Operand::coded(Coded::Int8(codes), Tensor::zeros([1, inputs], (device, dtype)));
        let take = |product: LinearProduct, lhs: &[f32]| {
            let lhs = tensor(lhs, [tokens, lhs.len() / tokens], dtype, device);
            values(&product.take(Arithmetic::Int8, lhs, &operand, None, DType::F32))
        };

        // Beside this outlier, one term of codes would hold nothing else.
        let mut x = noise(tokens * inputs, 1);
        x.iter_mut().step_by(inputs).for_each(|first| *first = 256.0);
        let dot = |i: usize, from: usize| -> f32 {
            (from..inputs)
                .map(|k| x[i / outputs * inputs + k] * weight[i % outputs * inputs + k])
                .sum()
        };
        let output = take(LinearProduct::Output, &x).into_iter().enumerate();
        let rest: Vec<_> =
            output.map(|(i, value)| value - 256.0 * weight[i % outputs * inputs]).collect();
        assert_close(
            &rest,
            &Vec::from_iter((0..rest.len()).map(|i| dot(i, 1))),
            0.01,
            "the output",
        );

        let grad = noise(tokens * outputs, 2);
        let dot = |i: usize| -> f32 {
            (0..outputs)
                .map(|k| grad[i / inputs * outputs + k] * weight[k * inputs + i % inputs])
                .sum()
        };
        let expected = Vec::from_iter((0..tokens * inputs).map(dot));
        assert_close(
            &take(LinearProduct::InputGradient, &grad),
            &expected,
            0.015,
            "the input's gradient",
        );
    }
}
