//! Each fused operation, forward and backward, against the same maths in plain Burn operations
//! on FP64.

use burn::tensor::activation::{log_softmax, relu};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use lowbit_kernels::*;

use crate::support::*;

on_every_backend!(
    matmul_sums_in_fp32_and_rounds_once,
    matmul_reads_views_across_tile_edges,
    matmul_accumulates_into_leading_rows,
    linear_matches_reference,
    norms_match_reference,
    activations_match_reference,
    ungrouped_heads_match_reference,
    residual_with_dropout_matches_reference,
    a_branch_forks_at_its_norm_and_joins_in_its_product,
    an_adapter_forks_at_its_first_product,
    embedding_sums_frequent_tokens_in_fp32,
    rotary_matches_reference,
    rotary_angles_keep_fp32_precision,
    loss_head_matches_reference_at_any_chunking,
    loss_head_keeps_gradients_of_rare_tokens,
    loss_head_gives_nan_for_an_unknown_class,
    square_sums_see_every_element,
);

/// Runs `fused` on the target and `plain` in FP64, on the same seeded matrices, and compares the
/// outputs and every input's gradient. The fused side reads views with padded rows; where
/// their length is a multiple of 8, it can still load whole vectors.
pub fn check<const N: usize>(
    target: &Target,
    shapes: [[usize; 2]; N],
    fused: impl Fn([Tensor<2>; N]) -> Tensor<2>,
    plain: impl Fn([Tensor<2>; N]) -> Tensor<2>,
) {
    let run = |function: &dyn Fn([Tensor<2>; N]) -> Tensor<2>, dtype, device: &Device| {
        let inputs: [Tensor<2>; N] = std::array::from_fn(|i| {
            let [rows, columns] = shapes[i];
            let padding = if columns.is_multiple_of(8) { 8 } else { 3 };
            let padded = random([rows, columns + padding], i as u64, dtype, device);
            padded.narrow(1, 0, columns).autodiff().require_grad()
        });
        let output = function(inputs.clone());
        let mut results = vec![values(&output)];
        let grad = random(output.dims(), 99, output.dtype(), device);
        let gradients = backward_from(output, grad);
        results.extend(inputs.iter().map(|input| values(&input.grad(&gradients).unwrap())));
        results
    };
    let expected = run(&plain, DType::F64, &Device::flex());
    for &dtype in target.dtypes {
        let bound = tolerance(dtype);
        for (i, (actual, expected)) in
            run(&fused, dtype, &target.device).iter().zip(&expected).enumerate()
        {
            assert_close(actual, expected, bound, &format!("{dtype:?} result {i}"));
        }
    }
}

pub fn constant<const D: usize, const E: usize>(
    values: Vec<f32>,
    shape: [usize; D],
    like: &Tensor<E>,
) -> Tensor<D> {
    tensor(&values, shape, like.dtype(), &like.device())
}

fn ids(values: &[i32], like: &Tensor<2>) -> Tensor<1, Int> {
    Tensor::from_data(TensorData::from(values), &like.device())
}

pub fn mask(dropout: Dropout, rows: u32, columns: u32) -> Vec<f32> {
    (0..rows * columns).map(|i| dropout.factor(i / columns, i % columns)).collect()
}

fn matmul_sums_in_fp32_and_rounds_once(target: &Target) {
    // Past 2048, adding 1 in FP16 changes nothing.
    let ones = |shape| Tensor::<2>::ones(shape, (&target.device, DType::F16));
    assert_eq!(values(&matmul(ones([2, 4096]), ones([4096, 2]), DType::F16)), [4096.0; 4]);
    let large = matmul(ones([2, 64]) * 100, ones([64, 2]) * 100, DType::F32);
    assert_eq!(values(&large), [640_000.0; 4]);
}

fn matmul_reads_views_across_tile_edges(target: &Target) {
    for [m, k, n] in [[1, 1, 1], [1, 70, 1100], [7, 530, 17], [531, 9, 401]] {
        for transposed in [[false, false], [false, true], [true, false], [true, true]] {
            let operands = |dtype, device: &Device| {
                [(0, m, k), (1, k, n)].map(|(i, rows, columns)| match transposed[i] {
                    true => random([2, columns, rows], i as u64, dtype, device).transpose(),
                    false => random([2, rows, columns + 1], i as u64, dtype, device)
                        .narrow(2, 1, columns),
                })
            };
            let [lhs, rhs] = operands(DType::F64, &Device::flex());
            let expected = values(&lhs.matmul(rhs));
            let [lhs, rhs] = operands(DType::F16, &target.device);
            // The inputs' grid makes every FP32 sum exact.
            assert!(
                values(&matmul(lhs, rhs, DType::F32)) == expected,
                "{m}x{k}x{n} {transposed:?}"
            );
        }
    }
}

fn matmul_accumulates_into_leading_rows(target: &Target) {
    let ones = |shape, dtype| Tensor::<3>::ones(shape, (&target.device, dtype));
    let total = ones([2, 3, 2], DType::F32);
    let sum =
        matmul_accumulate(total.clone(), ones([2, 2, 4], DType::F16), ones([2, 4, 2], DType::F16));
    assert_eq!(values(&sum), [5.0, 5.0, 5.0, 5.0, 1.0, 1.0].repeat(2));
    assert_eq!(values(&total), [1.0; 12], "a shared total is not overwritten");
}

fn linear_matches_reference(target: &Target) {
    for [rows, inputs, outputs] in [[133, 20, 37], [1030, 16, 24]] {
        check(
            target,
            [[rows, inputs], [outputs, inputs], [1, outputs]],
            |[x, weight, bias]| linear(x, weight, Some(bias.reshape([outputs]))),
            |[x, weight, bias]| x.matmul(weight.transpose()) + bias,
        );
    }
    // A bias that starts at an odd address, which cuBLAS must be told before it picks a kernel.
    let odd = |bias: Tensor<2>| bias.narrow(1, 1, 24);
    check(
        target,
        [[32, 16], [24, 16], [1, 25]],
        |[x, weight, bias]| linear(x, weight, Some(odd(bias).reshape([24]))),
        |[x, weight, bias]| x.matmul(weight.transpose()) + odd(bias),
    );
    check(
        target,
        [[1, 700], [130, 700]],
        |[x, weight]| linear(x, weight, None),
        |[x, weight]| x.matmul(weight.transpose()),
    );
}

fn norms_match_reference(target: &Target) {
    use Standard::{Length, MeanSquare, Variance};

    // About half of the last case's groups are shorter than its epsilon.
    let cases = [
        (Variance, 45, 1, 0.01),
        (Variance, 264, 1, 0.01),
        (MeanSquare, 48, 3, 0.01),
        (Length, 24, 2, 2.0),
    ];
    for (standard, width, groups, epsilon) in cases {
        let norm = Norm { standard, epsilon, groups };
        let plain = |[x, gain, bias]: [Tensor<2>; 3]| {
            let x = x.reshape([70 * groups, width / groups]);
            let x = if standard == Variance { x.clone() - x.mean_dim(1) } else { x };
            let size = match standard {
                Length => x.clone().square().sum_dim(1).sqrt().clamp_min(epsilon),
                _ => (x.clone().square().mean_dim(1) + epsilon).sqrt(),
            };
            (x / size).reshape([70, width]) * gain + bias
        };
        let fused = |[x, gain, bias]: [Tensor<2>; 3]| {
            normalize(x, gain.reshape([width]), Some(bias.reshape([width])), norm)
        };
        check(target, [[70, width], [1, width], [1, width]], fused, plain);
    }
}

fn activations_match_reference(target: &Target) {
    type Plain = fn(Tensor<2>) -> Tensor<2>;
    let cases: [(Activation, Plain); 8] = [
        (Activation::Gelu, |x| x.clone() * ((x / 2f64.sqrt()).erf() + 1) / 2),
        (Activation::GeluTanh, |x| {
            let cubic = x.clone() + x.clone().powi_scalar(3) * 0.044715;
            x * ((cubic * (2.0 / std::f64::consts::PI).sqrt()).tanh() + 1) / 2
        }),
        (Activation::Relu, relu),
        (Activation::Softsign, |x| x.clone() / (x.abs() + 1)),
        (Activation::Silu, |x| x.clone() / (x.neg().exp() + 1)),
        (Activation::Mish, |x| x.clone() * x.exp().log1p().tanh()),
        (Activation::Sigmoid, |x| (x.neg().exp() + 1).recip()),
        (Activation::Identity, |x| x),
    ];
    for ((function, plain), width) in cases.into_iter().zip([700, 704, 9].into_iter().cycle()) {
        // Both forms share each function's code, so each needs to see only some of them.
        if width == 700 {
            check(target, [[3, width]], |[x]| activate(x * 4, function), |[x]| plain(x * 4));
        } else {
            let gated = |[x]: [Tensor<2>; 1]| {
                x.clone().narrow(1, 0, width) * 4 * plain(x.narrow(1, width, width) * 4)
            };
            check(target, [[3, 2 * width]], |[x]| gate(x * 4, function), gated);
        }
    }
}

#[test]
fn activations_take_huge_inputs_and_keep_nan() {
    use Activation::*;

    let x =
        tensor(&[-6e4, 6e4, f32::NAN], [3], DType::F16, &Device::flex()).autodiff().require_grad();
    for function in [Gelu, GeluTanh, Relu, Softsign, Silu, Mish, Sigmoid, Identity] {
        let output = activate(x.clone(), function);
        let finite =
            |tensor: &Tensor<1>| values(tensor).iter().map(|x| x.is_finite()).collect::<Vec<_>>();
        assert_eq!(finite(&output), [true, true, false], "{function:?}");
        let ones = output.ones_like().inner();
        assert_eq!(
            finite(&x.grad(&backward_from(output, ones)).unwrap())[..2],
            [true; 2],
            "{function:?}"
        );
    }
}

fn ungrouped_heads_match_reference(target: &Target) {
    // Six queries, then two keys, then two values.
    let order = [0, 6, 8, 1, 6, 8, 2, 6, 8, 3, 7, 9, 4, 7, 9, 5, 7, 9];
    for size in [3, 16] {
        let plain = |[x]: [Tensor<2>; 1]| {
            x.clone().reshape([5, 10, size]).select(1, ids(&order, &x)).reshape([5, 18 * size])
        };
        check(target, [[5, 10 * size]], |[x]| ungroup_heads(x, Heads::new(6, 2, size)), plain);
    }
}

fn residual_with_dropout_matches_reference(target: &Target) {
    let noise = Dropout::new(0.25, RandomKey::new(7));
    for width in [33, 24] {
        check(
            target,
            [[40, width]; 2],
            |[x, branch]| add(x, dropout(branch, noise)),
            |[x, branch]| constant(mask(noise, 40, width as u32), [40, width], &x) * branch + x,
        );
    }
}

/// The tallest has more rows than one team of a GPU sums.
fn a_branch_forks_at_its_norm_and_joins_in_its_product(target: &Target) {
    let norm = Norm { standard: Standard::MeanSquare, epsilon: 0.01, groups: 1 };
    for [rows, width] in [[9, 13], [70, 64], [if target.is_cuda() { 8200 } else { 300 }, 8]] {
        check(
            target,
            [[rows, width], [1, width], [width, width], [1, width]],
            |[x, gain, weight, bias]| {
                let (normalized, x) = normalize_fork(x, gain.reshape([width]), None, norm);
                linear(
                    normalized,
                    weight,
                    Addends { bias: Some(bias.reshape([width])), matrix: Some(x) },
                )
            },
            |[x, gain, weight, bias]| {
                let normalized = x.clone() / (x.clone().square().mean_dim(1) + 0.01).sqrt() * gain;
                normalized.matmul(weight.transpose()) + bias + x
            },
        );
    }
}

fn an_adapter_forks_at_its_first_product(target: &Target) {
    check(
        target,
        [[21, 64], [8, 64], [64, 8]],
        |[x, a, b]| {
            let (narrow, x) = linear_fork(x, a);
            linear(narrow, b, Addends::matrix(Some(x * 2)))
        },
        |[x, a, b]| x.clone().matmul(a.transpose()).matmul(b.transpose()) + x * 2,
    );
}

#[test]
fn dropout_masks_have_their_rate_and_are_independent() {
    let key = RandomKey::new(1);
    let [a, b] = [0, 1].map(|i| mask(Dropout::new(0.25, key.child(i)), 500, 500));
    let both_dropped = |x: &[f32], y: &[f32]| {
        x.iter().zip(y).filter(|&(x, y)| x + y == 0.0).count() as f32 / 250_000.0
    };
    assert!((both_dropped(&a, &a) - 0.25).abs() < 0.003);
    for other in [&b[..], &a[1..], &a[500..]] {
        assert!((both_dropped(&a, other) - 0.0625).abs() < 0.002);
    }
    assert!((a.iter().map(|&x| f64::from(x)).sum::<f64>() / 250_000.0 - 1.0).abs() < 0.004);
}

fn embedding_sums_frequent_tokens_in_fp32(target: &Target) {
    let tokens = [3, 0, 3, 4, 3];
    let lookup = |[table]: [Tensor<2>; 1]| table.clone().select(0, ids(&tokens, &table));
    for width in [5, 16] {
        check(
            target,
            [[6, width]],
            |[table]| embedding(table.clone(), ids(&tokens, &table)),
            lookup,
        );
    }

    // As in text: a few tokens are frequent, and their runs in sorted order cross many spans.
    for count in [1, 255, 1000, 4099] {
        let draw = |i| (RandomKey::new(count).bits(i) % 1000) as f32 / 1000.0;
        let tokens: Vec<_> = (0..count).map(|i| (300.0 * draw(i).powi(4)) as i32).collect();
        check(
            target,
            [[300, 24]],
            |[table]| embedding(table.clone(), ids(&tokens, &table)),
            |[table]| table.clone().select(0, ids(&tokens, &table)),
        );
    }

    let table = Tensor::<2>::zeros([2, 1], (&target.device, DType::F16)).autodiff().require_grad();
    let rows = embedding(table.clone(), ids(&[1; 4096], &table));
    let gradients = backward_from(rows, Tensor::ones([4096, 1], (&target.device, DType::F16)));
    assert_eq!(values(&table.grad(&gradients).unwrap()), [0.0, 4096.0]);
}

/// The queries, keys and values of `[samples · length, width]`, each as `[samples, heads, length,
/// size]`. It states the stored layout apart from [`Heads`].
pub fn parts(x: Tensor<2>, samples: usize, heads: Heads) -> [Tensor<4>; 3] {
    let (queries, keys, size) = (heads.queries(), heads.keys(), heads.size());
    let all = x.clone().reshape([samples, x.dims()[0] / samples, queries + 2 * keys, size]);
    [(0, 0, queries), (1, queries, keys), (2, queries + keys, keys)].map(|(part, first, count)| {
        let place = |head| if keys == queries { 3 * head + part } else { first + head } as i32;
        let places: Vec<_> = (0..count).map(place).collect();
        all.clone().select(2, ids(&places, &x)).swap_dims(1, 2)
    })
}

fn rotary_matches_reference(target: &Target) {
    // 2 samples, 5 positions and 4 heads. A row of the last has wider vectors than its heads.
    for (pairs, keys, size, magnitude) in
        [(2, 4, 6, 1.0), (8, 4, 24, 1.0), (8, 2, 16, 1.25), (4, 2, 9, 0.5)]
    {
        let heads = Heads::new(4, keys, size);
        let frequency = |pair: usize| 100f32.powf(-(pair as f32) / pairs as f32);
        let frequencies: Vec<_> = (0..pairs).map(frequency).collect();
        let table = match magnitude {
            1.0 => RotaryTable::new(8, 2 * pairs, 100.0, &target.device),
            _ => RotaryTable::from_frequencies(8, &frequencies, magnitude, &target.device),
        };
        let flat = [10, heads.width()];
        let plain = |[x]: [Tensor<2>; 1]| {
            let angle = |i| (i / pairs) as f32 * frequencies[i % pairs];
            let angles = constant((0..5 * pairs).map(angle).collect(), [1, 1, 5, pairs], &x);
            let (cos, sin) = (angles.clone().cos() * magnitude, angles.sin() * magnitude);
            let turn = |x: Tensor<4>| {
                let [a, b] = [0, pairs].map(|first| x.clone().narrow(3, first, pairs));
                let turned = [
                    a.clone() * cos.clone() - b.clone() * sin.clone(),
                    b * cos.clone() + a * sin.clone(),
                ];
                x.slice_assign(
                    [0..2, 0..turned[0].dims()[1], 0..5, 0..2 * pairs],
                    Tensor::cat(turned.into(), 3),
                )
            };
            let [q, k, v] = parts(x, 2, heads);
            let all = Tensor::cat(vec![turn(q), turn(k), v], if keys == 4 { 3 } else { 1 });
            all.swap_dims(1, 2).reshape(flat)
        };
        let fused =
            |[x]: [Tensor<2>; 1]| rotary(x.reshape([2, 5, flat[1]]), heads, &table).reshape(flat);
        check(target, [flat], fused, plain);
    }
}

fn rotary_angles_keep_fp32_precision(target: &Target) {
    let table = RotaryTable::new(1858, 32, 10_000.0, &target.device);
    let mut qkv = vec![0.0; 1858 * 96];
    qkv[1857 * 96 + 1] = 1.0;
    let turned = values(&rotary(
        tensor(&qkv, [1, 1858, 96], DType::F16, &target.device),
        Heads::new(1, 1, 32),
        &table,
    ));
    let query = &turned[1857 * 96..];
    assert_close(
        &[query[1], query[17]],
        &[1044.268f32.cos(), 1044.268f32.sin()],
        1e-3,
        "cosine and sine",
    );
}

fn loss_head_matches_reference_at_any_chunking(target: &Target) {
    use Chunks::{Classes, Tokens, TokensThenClasses};
    let targets = [0, 49, 7, 7, 20, 3, 48];
    let cases = [
        (Tokens(3), 50, None),
        (Tokens(100), 50, Some(1.5)),
        (Tokens(100), 9000, None),
        (TokensThenClasses(3, 20), 50, Some(1.5)),
        (Classes(20), 50, None),
        (Classes(48), 50, Some(1.5)),
    ];
    for (chunks, classes, cap) in cases {
        let plain = |[x, weight]: [Tensor<2>; 2]| {
            let picks = ids(&targets, &x).reshape([7, 1]);
            let logits =
                cap.iter().fold(x.matmul(weight.transpose()), |x, &cap| (x / cap).tanh() * cap);
            -log_softmax(logits, 1).gather(1, picks).mean().reshape([1, 1])
        };
        let fused = |[x, weight]: [Tensor<2>; 2]| {
            let targets = ids(&targets, &x);
            linear_cross_entropy(x, weight, targets, chunks, cap, None).reshape([1, 1])
        };
        check(target, [[7, 12], [classes, 12]], fused, plain);
    }
}

/// So a stored run resumes exactly, whichever of the two it was trained with.
#[test]
fn loss_head_gives_the_same_bits_if_it_keeps_its_logits_gradients() {
    let [summed, kept] = [Chunks::Tokens(3), Chunks::TokensThenClasses(3, 100)].map(|chunks| {
        let [x, weight] = [7, 250].map(|rows| {
            random([rows, 40], rows as u64, DType::F16, &Device::flex()).autodiff().require_grad()
        });
        let targets = ids(&[0, 249, 7, 7, 120, 3, 48], &x);
        let loss = linear_cross_entropy(x.clone(), weight.clone(), targets, chunks, None, None);
        let gradients = (loss * 64).backward();
        [x, weight].map(|input| values(&input.grad(&gradients).unwrap()))
    });
    assert_eq!(kept, summed);
}

fn loss_head_keeps_gradients_of_rare_tokens(target: &Target) {
    for chunks in [Chunks::Tokens(1), Chunks::TokensThenClasses(1, 1), Chunks::Classes(1)] {
        // The second class has probability e^-20 = 2e-9, which is zero in FP16.
        let x = tensor(&[1.0], [1, 1], DType::F16, &target.device).autodiff();
        let weight =
            tensor(&[20.0, 0.0], [2, 1], DType::F16, &target.device).autodiff().require_grad();
        let loss = linear_cross_entropy(x, weight.clone(), ids(&[0], &weight), chunks, None, None);
        let grad = values(&weight.grad(&(loss * 65536).backward()).unwrap());
        assert_close(&grad[1..], &[65536.0 * (-20f32).exp()], 5e-4, "the rare class's gradient");
    }
}

fn loss_head_gives_nan_for_an_unknown_class(target: &Target) {
    let x = random([2, 3], 0, DType::F32, &target.device);
    for (class, chunks) in
        [2, -1].into_iter().flat_map(|it| [(it, Chunks::Tokens(2)), (it, Chunks::Classes(1))])
    {
        let loss =
            linear_cross_entropy(x.clone(), x.clone(), ids(&[0, class], &x), chunks, None, None);
        assert!(values(&loss)[0].is_nan());
    }
}

fn square_sums_see_every_element(target: &Target) {
    // More alike tensors than one launch takes, and then some that break a group.
    let lengths = [[24; 13].as_slice(), &[1, 4097, 300_008, 300_001]].concat();
    for &dtype in target.dtypes {
        let sums = |data: &[Vec<f32>]| {
            let mut sums = SquareSums::default();
            for data in data {
                // The tensor is a view, and what lies beyond it must not count.
                let longer = [data.as_slice(), &[1e3; 8]].concat();
                let whole = tensor(&longer, [longer.len()], dtype, &target.device);
                sums.push(whole.narrow(0, 0, data.len()));
            }
            values(&sums.finish().unwrap())
        };
        // Squares that overflow FP16.
        let large = |(&len, seed)| noise(len, seed).iter().map(|x| x * 1024.0).collect();
        let mut data: Vec<Vec<f32>> = lengths.iter().zip(0..).map(large).collect();
        let found = sums(&data);
        assert_eq!(found.len(), data.len());
        for (sum, data) in found.into_iter().zip(&data) {
            let expected = data.iter().map(|&x| f64::from(x * x)).sum::<f64>() as f32;
            assert_close(&[sum], &[expected], 5e-7, "sum");
        }
        data.iter_mut().skip(12).for_each(|data| *data.last_mut().unwrap() = f32::NAN);
        assert!(sums(&data).iter().enumerate().all(|(i, sum)| sum.is_nan() == (i >= 12)));
    }
}
