//! Weights that are stored as codes, against the same layers over the floats that those stand for.

use burn::module::{Module, Param};
use burn::tensor::{DType, Device, Int, Tensor};
use burn_lowbit::nn::{Linear, Lora};
use burn_lowbit::{AdamWConfig, LossScalerConfig, LowbitConfig, Precision};
use lowbit_kernels::*;

use crate::support::*;

on_every_backend!(
    nf4_stands_for_its_levels_times_its_scales,
    nf4_hides_no_value_that_is_not_finite,
    a_layer_over_codes_is_that_over_their_values,
    a_table_and_a_head_may_be_codes,
    an_adapter_learns_over_nf4_that_never_changes,
);

/// With rows of different sizes, so that a scale in the wrong place shows.
fn weight(shape: [usize; 2], device: &Device) -> Tensor<2> {
    let random = noise(shape[0] * shape[1], 1).into_iter().enumerate();
    let values: Vec<_> =
        random.map(|(at, it)| it * (1 + at / shape[1] % 5) as f32 / 32.0).collect();
    tensor(&values, shape, DType::F32, device)
}

fn both_forms(weight: Tensor<2>) -> [Coded; 2] {
    [Coded::Int8(Int8Matrix::quantize(weight.clone())), Coded::Nf4(Nf4Matrix::quantize(weight))]
}

/// The codes, and their values.
fn operands(codes: &Coded, dtype: DType, device: &Device) -> [Operand; 2] {
    let stand_in = Tensor::zeros([1, codes.dims()[1]], (device, dtype));
    [Operand::coded(codes.clone(), stand_in), codes.dequantize(dtype).into()]
}

fn nf4_stands_for_its_levels_times_its_scales(target: &Target) {
    let shapes = [[1, 1], [5, 3], [9, 70], [131, 128]].into_iter();
    for (shape @ [rows, columns], &dtype) in shapes.zip(target.dtypes.iter().cycle()) {
        let x = convert(weight(shape, &target.device), dtype);
        let matrix = Nf4Matrix::quantize(x.clone());
        let (packed, scales) = (matrix.packed(), values(&dequantize(matrix.scales())));
        let offset = values(&matrix.offset())[0];
        let value = |at: usize| {
            let code = if at.is_multiple_of(2) { packed[at / 2] >> 4 } else { packed[at / 2] & 15 };
            NF4_LEVELS[usize::from(code)] * (scales[at / 64] + offset)
        };
        let expected: Vec<_> = (0..rows * columns).map(value).collect();
        let stored = Nf4Matrix::from_packed(&packed, matrix.scales(), matrix.offset(), shape);
        assert_close(&values(&stored.dequantize(DType::F32)), &expected, 3e-7, "in FP32");
        assert_close(&values(&matrix.dequantize(dtype)), &expected, tolerance(dtype), "rounded");
        // Half of the widest gap between levels, and a little for the scales.
        assert_close(&expected, &values(&x), 0.16, &format!("{shape:?}"));

        let padded = Tensor::cat(vec![x.clone(), x.clone()], 1).narrow(1, 0, columns);
        assert!(Nf4Matrix::quantize(padded).packed() == packed);

        let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>();
        let errors = squares(&mut values(&x).into_iter().zip(expected).map(|(a, b)| a - b));
        let exact = (errors / squares(&mut values(&x).into_iter())).sqrt();
        let measured = Coded::Nf4(matrix).error_against(x).unwrap() as f32;
        let bound = if rows <= 64 { 1e-5 } else { 0.03 };
        assert_close(&[measured], &[exact], bound, "its error, for many rows from a sample");
    }
}

fn nf4_hides_no_value_that_is_not_finite(target: &Target) {
    for bad in [f32::INFINITY, f32::NAN] {
        let mut x = noise(3 * 70, 1);
        x[100] = bad;
        let matrix = Nf4Matrix::quantize(tensor(&x, [3, 70], DType::F32, &target.device));
        assert!(values(&matrix.dequantize(DType::F32)).iter().all(|it| !it.is_finite()), "{bad}");
    }
}

fn a_layer_over_codes_is_that_over_their_values(target: &Target) {
    let device = &target.device;
    let mut shapes = vec![[1, 70, 33], [7, 128, 19]];
    // Several bands on a software device, and several blocks each way on the host. There, the last
    // two are summed in segments.
    shapes.extend((!is_gpu(device)).then_some([3, 601, 530]));
    if *device == Device::flex() {
        shapes.extend([[100, 320, 270], [2, 1, 9], [2, 9001, 5], [2, 5, 9001]]);
    }
    for ([m, k, n], &dtype) in shapes.into_iter().zip(target.dtypes.iter().cycle()) {
        for codes in both_forms(weight([n, k], device)) {
            let [coded, floats] = operands(&codes, dtype, device).map(|weight| {
                let x = random([m, k], 2, dtype, device).autodiff().require_grad();
                let output = linear(x.clone(), weight.clone(), Some(random([n], 3, dtype, device)));
                let gradients = backward_from(output.clone(), random([m, n], 4, dtype, device));
                let invariant = batch_invariant(|| weight.project(x.clone(), DType::F32));
                [output, x.grad(&gradients).unwrap(), invariant].each_ref().map(values)
            });
            for (coded, floats) in coded.iter().zip(&floats) {
                assert_close(coded, floats, tolerance(dtype), &format!("{dtype:?} {m}x{k}x{n}"));
            }
        }
    }
}

#[test]
fn a_row_over_codes_has_the_same_bits_in_any_batch() {
    let device = &Device::flex();
    for codes in both_forms(weight([50, 900], device)) {
        let ([weight, _], x) =
            (operands(&codes, DType::BF16, device), random([9, 900], 2, DType::BF16, device));
        let first = |rows| {
            let x = x.clone().narrow(0, 0, rows);
            values(&batch_invariant(|| weight.project(x, DType::F32)))[..50].to_vec()
        };
        assert_eq!(first(1), first(9));
    }
}

fn a_table_and_a_head_may_be_codes(target: &Target) {
    let (device, dtype) = (&target.device, DType::F16);
    let ids = || Tensor::<1, Int>::from_data([49, 0, 17, 17, 32], (device, DType::I32));
    for codes in both_forms(weight([50, 40], device)) {
        let [coded, floats] = operands(&codes, dtype, device);
        assert_eq!(
            values(&embedding(coded.clone(), ids())),
            values(&embedding(floats.clone(), ids()))
        );
        for chunks in [Chunks::Tokens(3), Chunks::TokensThenClasses(3, 19), Chunks::Classes(19)] {
            let [coded, floats] = [&coded, &floats].map(|weight| {
                let x = random([5, 40], 2, dtype, device).autodiff().require_grad();
                let loss =
                    linear_cross_entropy(x.clone(), weight.clone(), ids(), chunks, None, None);
                let gradients =
                    backward_from(loss.clone(), tensor(&[1.0], [1], DType::F32, device));
                [values(&loss), values(&x.grad(&gradients).unwrap())]
            });
            for (coded, floats) in coded.iter().zip(&floats) {
                assert_close(coded, floats, tolerance(dtype), &format!("{chunks:?}"));
            }
        }
    }
}

fn frozen_layer(seed: u64, device: &Device) -> Linear {
    let device = &device.clone().autodiff();
    let param =
        |values: &[f32], shape| Param::from_tensor(tensor(values, shape, DType::F32, device));
    let weights: Vec<_> = noise(16 * 32, seed).iter().map(|it| it / 8.0).collect();
    let mut layer = Linear::new(param(&weights, [16, 32]), None).frozen_in_nf4();
    layer.lora = Some(Lora::new(param(&noise(128, 5), [4, 32]), param(&[0.0; 64], [16, 4]), 2.0));
    layer
}

fn an_adapter_learns_over_nf4_that_never_changes(target: &Target) {
    let layer = frozen_layer(1, &target.device);
    let base = |layer: &Linear| values(&layer.weight().codes().unwrap().dequantize(DType::F32));
    let before = base(&layer);
    let config = LowbitConfig::new(AdamWConfig::new())
        .with_precision(Precision::Fp16)
        .with_loss_scale(Some(LossScalerConfig::fixed(64.0)));
    let (mut layer, mut optimizer) = config.init(layer).unwrap();
    assert_eq!(optimizer.footprint().parameters, 4 * (32 + 16));

    let x = random([4, 32], 3, DType::F16, &target.device);
    let losses = [(); 20].map(|()| {
        let (mut sums, output) = (optimizer.begin_step(1), layer.forward(x.clone()));
        sums.collect(&layer, &mut backward_from(output.clone(), output.clone().inner()));
        (layer, _) = optimizer.step(0.03, layer.clone(), sums).unwrap();
        values(&output).iter().map(|value| value * value).sum::<f32>()
    });
    assert!(losses[19] < losses[0] / 4.0, "{losses:?}");
    assert_eq!(base(&layer), before);
}

#[test]
fn a_record_holds_all_of_an_nf4_layer() {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::flex());
    let (path, x) = (folder.path().join("layer.bpk"), random([3, 32], 9, DType::F32, &device));
    frozen_layer(1, &device).save_file(&path).unwrap();
    let loaded = frozen_layer(2, &device).load_file(&path);
    assert_eq!(values(&loaded.forward(x.clone())), values(&frozen_layer(1, &device).forward(x)));
}
