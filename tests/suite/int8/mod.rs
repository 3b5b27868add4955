//! The INT8 kernels, against sums of 64-bit integers and of FP64.

mod layers;

use burn::tensor::{DType, Device, Tensor};
use lowbit_kernels::*;

use crate::support::*;

on_every_backend!(
    the_integer_product_is_exact_across_tile_edges,
    the_integer_product_is_exact_for_extreme_codes,
    quantising_rounds_to_the_nearest_code_in_any_layout,
    a_product_is_that_of_its_codes_rescaled,
    a_sum_too_long_for_32_bits_goes_in_parts,
    a_value_that_is_not_finite_reaches_all_its_results,
    each_product_of_a_layer_is_chosen_alone,
    outlier_columns_keep_their_digits,
    a_row_is_not_changed_by_the_outliers_of_others,
    a_frozen_layer_passes_gradients_on,
    every_kind_of_layer_adds_onto_a_stream,
    the_head_keeps_probabilities_far_below_a_step,
);

/// From −128 to 127.
fn random_codes(len: usize, seed: u64) -> Vec<i8> {
    noise(len, seed).into_iter().map(|value| (value * 128.0) as i8).collect()
}

fn integer_reference(lhs: &[i8], rhs: &[i8], depth: usize) -> Vec<i64> {
    let dot =
        |a: &[i8], b: &[i8]| a.iter().zip(b).map(|(&a, &b)| i64::from(a) * i64::from(b)).sum();
    lhs.chunks(depth).flat_map(|a| rhs.chunks(depth).map(move |b| dot(a, b))).collect()
}

fn assert_exact(lhs: &[i8], rhs: &[i8], depth: usize, device: &Device) {
    let [left, right] = [lhs, rhs].map(|codes| {
        Int8Matrix::from_codes(codes, Tensor::ones([codes.len() / depth], (device, DType::F32)))
    });
    let product: Vec<i64> = left.integer_product(&right).to_data().iter().collect();
    assert!(
        product == integer_reference(lhs, rhs, depth),
        "{:?} by {:?}",
        left.dims(),
        right.dims()
    );
    assert!(left.codes() == lhs);
}

fn the_integer_product_is_exact_across_tile_edges(target: &Target) {
    for [m, k, n] in [[1, 1, 1], [2, 1100, 300], [5, 70, 33], [131, 200, 264]] {
        assert_exact(&random_codes(m * k, 1), &random_codes(n * k, 2), k, &target.device);
    }
}

fn the_integer_product_is_exact_for_extreme_codes(target: &Target) {
    let pairs = [[-128, -128], [127, 127], [-128, 127], [-127, -127], [127, -128]];
    // Few rows and many have kernels of their own. A software driver would take minutes at full depth.
    let many = if is_gpu(&target.device) || target.device == Device::flex() {
        MAX_INT8_DEPTH
    } else {
        1024
    };
    for (rows, depth) in [(3, MAX_INT8_DEPTH), (5, many)] {
        let codes: Vec<i8> = pairs[..rows].iter().flat_map(|pair| pair.repeat(depth / 2)).collect();
        assert_exact(&codes, &codes, depth, &target.device);
    }
}

/// Rows of very different sizes, the second all zeros, as a view with padded rows or columns.
fn uneven(
    [rows, columns]: [usize; 2],
    by_columns: bool,
    dtype: DType,
    device: &Device,
) -> Tensor<2> {
    let size = |row: usize| [1.0, 0.0, 64.0, 1.0 / 64.0][row % 4];
    let (random, stored) =
        (noise(rows * columns, 3), if by_columns { [columns, rows] } else { [rows, columns] });
    let value = |at: usize| {
        let (run, step) = (at / (stored[1] + 4), at % (stored[1] + 4));
        let (row, column) = if by_columns { (step, run) } else { (run, step) };
        if step < stored[1] { size(row) * random[row * columns + column] } else { 1000.0 }
    };
    let padded: Vec<f32> = (0..stored[0] * (stored[1] + 4)).map(value).collect();
    let view = tensor(&padded, [stored[0], stored[1] + 4], dtype, device).narrow(1, 0, stored[1]);
    if by_columns { view.transpose() } else { view }
}

fn quantising_rounds_to_the_nearest_code_in_any_layout(target: &Target) {
    let shapes = [[5, 3], [131, 72], [6, 1090]].into_iter().zip(target.dtypes.iter().rev().cycle());
    for ((shape, &dtype), by_columns) in shapes.flat_map(|case| [(case, false), (case, true)]) {
        let x = uneven(shape, by_columns, dtype, &target.device);
        let matrix = Int8Matrix::quantize(x.clone());
        let (x, codes, scales) = (values(&x), matrix.codes(), values(&matrix.scales()));
        let decoded = values(&matrix.dequantize(DType::F32));
        for (at, &value) in x.iter().enumerate() {
            let row = at / shape[1];
            let peak =
                x[row * shape[1]..][..shape[1]].iter().fold(0.0, |peak, x| x.abs().max(peak));
            let is_right = (scales[row] * 127.0 - peak).abs() <= 1e-6 * peak
                && decoded[at] == f32::from(codes[at]) * scales[row]
                && (decoded[at] - value).abs() <= 0.5001 * scales[row];
            assert!(is_right, "{dtype:?} {shape:?} {by_columns}: {value} at {at} is {}", codes[at]);
        }
        // Codes in the padding would add to this.
        let squares: Vec<i64> = matrix.integer_product(&matrix).to_data().iter().collect();
        assert!(squares == integer_reference(&codes, &codes, shape[1]));
    }
}

fn a_product_is_that_of_its_codes_rescaled(target: &Target) {
    let cases =
        [[2, 130, 35], [70, 96, 264], [9, 40, 6]].into_iter().zip(target.dtypes.iter().cycle());
    for ([m, k, n], &dtype) in cases {
        let lhs = uneven([m, k], false, dtype, &target.device);
        let (rhs, bias) =
            (random([k, n], 4, dtype, &target.device), random([n], 5, dtype, &target.device));
        let product = int8_matmul(lhs.clone(), rhs.clone(), Some(bias.clone()), dtype);
        assert_eq!(product.dtype(), dtype);

        let [left, right] = [lhs, rhs.transpose()].map(Int8Matrix::quantize);
        let sums = integer_reference(&left.codes(), &right.codes(), k);
        let [left, right, bias] = [left.scales(), right.scales(), bias].each_ref().map(values);
        let expected: Vec<f32> = (0..m * n)
            .map(|at| sums[at] as f32 * left[at / n] * right[at % n] + bias[at % n])
            .collect();
        for (actual, expected) in values(&product).chunks(n).zip(expected.chunks(n)) {
            assert_close(actual, expected, tolerance(dtype), &format!("{dtype:?}"));
        }
    }
}

fn a_sum_too_long_for_32_bits_goes_in_parts(target: &Target) {
    let ones = |shape| Tensor::<2>::ones(shape, (&target.device, DType::F32));
    let product = int8_matmul(ones([2, 140_000]), ones([2, 140_000]).transpose(), None, DType::F32);
    assert_close(&values(&product), &[140_000.0; 4], 1e-6, "a sum of ones");
}

fn a_value_that_is_not_finite_reaches_all_its_results(target: &Target) {
    let [m, k, n] = [6, 70, 5];
    for bad in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN] {
        let (mut lhs, mut rhs) = (noise(m * k, 1), noise(k * n, 2));
        (lhs[2 * k + 69], rhs[40 * n + 3]) = (bad, bad);
        // Even a row of zeros must not hide it.
        lhs[..k].fill(0.0);
        let operand = |values, shape| tensor(values, shape, DType::F16, &target.device);
        let product = int8_matmul(operand(&lhs, [m, k]), operand(&rhs, [k, n]), None, DType::F16);
        for (at, value) in values(&product).into_iter().enumerate() {
            assert_eq!(value.is_finite(), at / n != 2 && at % n != 3, "{bad} gave {value} at {at}");
        }
        let weight = Int8Matrix::quantize(random([n, k], 3, DType::F16, &target.device));
        let output = values(&frozen_linear(operand(&lhs, [m, k]), &weight, None, Some(6.0)));
        assert!(output[2 * n..3 * n].iter().all(|value| !value.is_finite()), "{bad}");
    }
}

fn each_product_of_a_layer_is_chosen_alone(target: &Target) {
    let input = |shape, seed| random(shape, seed, DType::F16, &target.device);
    let run = |chosen: Option<LinearProduct>| {
        let [x, weight] =
            [input([20, 48], 1), input([24, 48], 2)].map(|x| x.autodiff().require_grad());
        let output = mixed_linear(x.clone(), weight.clone(), None, move |product, _, _| {
            if Some(product) == chosen { Arithmetic::Int8 } else { Arithmetic::Float }
        });
        let gradients = backward_from(output.clone(), input([20, 24], 3));
        [output, x.grad(&gradients).unwrap(), weight.grad(&gradients).unwrap()]
            .each_ref()
            .map(values)
    };
    let floats = run(None);
    let products =
        [LinearProduct::Output, LinearProduct::InputGradient, LinearProduct::WeightGradient];
    for chosen in products {
        for ((product, actual), floats) in products.into_iter().zip(run(Some(chosen))).zip(&floats)
        {
            assert_eq!(actual == *floats, product != chosen, "{product:?} with {chosen:?} in INT8");
            assert_close(&actual, floats, 0.015, "INT8 against floats");
        }
    }
}

fn outlier_columns_keep_their_digits(target: &Target) {
    let device = &target.device;
    let weight = Int8Matrix::quantize(random([40, 96], 1, DType::F32, device));
    for rows in [1, 37] {
        let mut x = noise(rows * 96, 2);
        // One is exactly the threshold.
        (x[5], x[rows * 96 - 2], x[50]) = (200.0, -150.0, 6.0);
        let (x, bias) =
            (tensor(&x, [rows, 96], DType::F32, device), random([40], 3, DType::F32, device));
        let exact = values(&linear(x.clone(), weight.dequantize(DType::F32), Some(bias.clone())));
        let [with, without] = [Some(6.0), None].map(|threshold| {
            relative_error(
                &values(&frozen_linear(x.clone(), &weight, Some(bias.clone()), threshold)),
                &exact,
            )
        });
        assert!(with < 2e-4 && without > 1e-2, "{rows} rows: {with} with, and {without} without");
    }
}

fn a_row_is_not_changed_by_the_outliers_of_others(target: &Target) {
    let device = &target.device;
    let weight = Int8Matrix::quantize(random([40, 96], 1, DType::F32, device));
    let mut x = noise(16 * 96, 2);
    (x[96 + 3], x[9 * 96 + 5], x[12 * 96 + 70]) = (7.0, 200.0, -150.0);
    let first_rows = |rows: usize| {
        let x = tensor(&x[..rows * 96], [rows, 96], DType::F32, device);
        values(&frozen_linear(x, &weight, None, Some(6.0)))[..2 * 40].to_vec()
    };
    // Whole columns in floats would move these by 5e-4.
    for rows in [2, 8] {
        assert_close(&first_rows(16), &first_rows(rows), 1e-6, &format!("beside {rows} rows"));
    }
}

fn a_frozen_layer_passes_gradients_on(target: &Target) {
    for &dtype in target.dtypes {
        let weight = Int8Matrix::quantize(random([600, 20], 1, dtype, &target.device));
        let gradients = |layer: &dyn Fn(Tensor<2>, Tensor<1>) -> Tensor<2>| {
            let x = random([7, 20], 2, dtype, &target.device).autodiff().require_grad();
            let bias = random([600], 3, dtype, &target.device).autodiff().require_grad();
            let all = backward_from(
                layer(x.clone(), bias.clone()),
                random([7, 600], 4, dtype, &target.device),
            );
            [values(&x.grad(&all).unwrap()), values(&bias.grad(&all).unwrap())]
        };
        let frozen = gradients(&|x, bias| frozen_linear(x, &weight, Some(bias), Some(0.99)));
        let dense = gradients(&|x, bias| linear(x, weight.dequantize(dtype), Some(bias)));
        for (frozen, dense) in frozen.iter().zip(&dense) {
            assert_close(frozen, dense, tolerance(dtype), &format!("{dtype:?}"));
        }
    }
}

fn every_kind_of_layer_adds_onto_a_stream(target: &Target) {
    let input = |shape, seed| random(shape, seed, DType::F16, &target.device);
    let (floats, in_int8) = (input([40, 24], 1), |_, _: &_, _: &_| Arithmetic::Int8);
    let codes = Int8Matrix::quantize(floats.clone());
    let stored = Operand::coded(Coded::Int8(codes.clone()), input([1, 24], 0));
    let layers: [&dyn Fn(Tensor<2>, Addends) -> Tensor<2>; 5] = [
        &|x, addends| mixed_linear(x, floats.clone(), addends, in_int8),
        &|x, addends| mixed_linear(x, stored.clone(), addends, in_int8),
        &|x, addends| linear(x, stored.clone(), addends),
        &|x, addends| frozen_linear(x, &codes, addends, None),
        &|x, addends| frozen_linear(x, &codes, addends, Some(0.9)),
    ];
    for (index, layer) in layers.into_iter().enumerate() {
        for rows in [2, 9] {
            let (x, bias) = (input([rows, 24], 2), Some(input([1, 40], 3).reshape([40])));
            let (stream, grad) =
                (input([rows, 40], 4).autodiff().require_grad(), input([rows, 40], 5));
            let expected =
                values(&add(layer(x.clone(), bias.clone().into()), stream.clone().inner()));
            let output = layer(x, Addends { bias, matrix: Some(stream.clone()) });
            assert_close(
                &values(&output),
                &expected,
                tolerance(DType::F16),
                &format!("layer {index}"),
            );
            let gradients = backward_from(output, grad.clone());
            assert_eq!(values(&stream.grad(&gradients).unwrap()), values(&grad), "layer {index}");
        }
    }
}

/// Each probability is an eighth of the step that the target's sets. Rounded to the nearest they would
/// all be lost, and with them what the classes' weights have in common.
fn the_head_keeps_probabilities_far_below_a_step(target: &Target) {
    use Chunks::{Classes, Tokens, TokensThenClasses};

    let (device, [tokens, classes, width]) = (&target.device, [24, 1000, 16]);
    let results = |chunks, in_int8| {
        let x = (random([tokens, width], 1, DType::F16, device) * 0.3).autodiff().require_grad();
        let weight =
            (random([classes, width], 2, DType::F16, device) * 0.5 + 0.5).autodiff().require_grad();
        let targets = Tensor::arange(0..tokens as i64, device);
        let logits = Logits { cap: None, in_int8 };
        let loss = linear_cross_entropy(x.clone(), weight.clone(), targets, chunks, logits, None);
        let gradients = (loss.clone() * 1024).backward();
        let of_weight = weight.grad(&gradients).unwrap();
        let never_targets = of_weight.clone().slice(tokens..);
        [
            values(&loss),
            values(&x.grad(&gradients).unwrap()),
            values(&of_weight),
            values(&never_targets),
        ]
    };
    let floats = results(Tokens(10), false);
    for chunks in [Tokens(10), TokensThenClasses(10, 384), Classes(384)] {
        for (index, (found, bound)) in
            results(chunks, true).iter().zip([1e-3, 0.25, 0.03, 0.03]).enumerate()
        {
            let error = relative_error(found, &floats[index]);
            assert!(error > 0.0 && error < bound, "{chunks:?}, result {index}: {error}");
        }
    }
}
