//! Attention, forward and backward, against the same maths in plain Burn operations on FP64.

use burn::tensor::activation::softmax;
use burn::tensor::{DType, Device, Tensor};
use lowbit_kernels::*;

use crate::kernels::{check, constant, mask};
use crate::support::*;

on_every_backend!(
    attention_matches_reference_at_any_tiling,
    attention_keeps_to_its_window_and_slopes,
    attention_keeps_to_each_example,
    attention_survives_scores_beyond_fp16,
);
// The other backends have no fused kernel, and would take the tiled form again.
on_backends!(flex, cuda: fused_attention_matches_reference, fused_attention_keeps_to_each_example);

/// `lengths` are those of the examples, through all samples; with none, each sample is one.
fn check_attention(
    target: &Target,
    shape: [usize; 4],
    lengths: &[u32],
    reach: Reach,
    probability: f64,
    tiles: AttentionTiles,
) {
    let [samples, length, heads, size] = shape;
    let (by_head, merged) = ([samples, length, heads, 3 * size], [samples * length, heads * size]);
    let noise = Dropout::new(probability, RandomKey::new(3));
    let positions = positions(lengths);
    let boundaries =
        (!lengths.is_empty()).then(|| Boundaries::new(&positions, length, &target.device));
    let plain = |[x]: [Tensor<2>; 1]| {
        // The paper's slopes for two heads, then the first of those for four.
        let slopes = if reach.alibi { [0.0625, 0.003_906_25, 0.25] } else { [0.0; 3] };
        let fade = |i: usize| {
            let (head, query) = (i / length / length, i / length % length);
            let position =
                positions.get(head / heads * length + query).map_or(query, |&it| it as usize);
            match query.checked_sub(i % length) {
                Some(gap) if gap <= reach.window.unwrap_or(gap).min(position) => {
                    -slopes[head % heads] * gap as f32
                }
                _ => -1e30,
            }
        };
        let scores = [samples, heads, length, length];
        let fades = constant((0..scores.iter().product()).map(fade).collect(), scores, &x);
        let kept = mask(noise, (samples * heads * length) as u32, length as u32);
        let kept = constant(kept, [samples, heads, length, length], &x);
        let [q, k, v] = [0, size, 2 * size]
            .map(|first| (x.clone() * 2).reshape(by_head).swap_dims(1, 2).narrow(3, first, size));
        let weights = softmax(q.matmul(k.transpose()) / (size as f64).sqrt() + fades, 3) * kept;
        weights.matmul(v).swap_dims(1, 2).reshape(merged)
    };
    let fused = |[x]: [Tensor<2>; 1]| {
        causal_attention((x * 2).reshape(by_head), reach, boundaries.as_ref(), noise, tiles)
            .reshape(merged)
    };
    check(target, [[samples * length, 3 * heads * size]], fused, plain);
}

fn attention_matches_reference_at_any_tiling(target: &Target) {
    for (queries, scores, probability) in [(4, 1, 0.0), (4, 200, 0.25), (128, 1 << 20, 0.25)] {
        check_attention(
            target,
            [3, 11, 2, 4],
            &[],
            Reach::default(),
            probability,
            AttentionTiles { queries, scores },
        );
    }
}

fn attention_keeps_to_its_window_and_slopes(target: &Target) {
    let reach = Reach { window: Some(2), alibi: true, ..Default::default() };
    check_attention(
        target,
        [2, 11, 3, 4],
        &[],
        reach,
        0.25,
        AttentionTiles { queries: 4, scores: 1 },
    );
}

fn attention_keeps_to_each_example(target: &Target) {
    let near = Reach { window: Some(2), alibi: true, ..Default::default() };
    for (reach, scores) in [(Reach::default(), 1), (near, 1 << 20)] {
        let (lengths, tiles) = ([9, 1, 11, 3, 17, 7], AttentionTiles { queries: 8, scores });
        check_attention(target, [2, 24, 3, 4], &lengths, reach, 0.25, tiles);
    }
}

/// The target's 16-bit types, and head sizes: on tensor cores, one for each plan of the fused kernel.
fn fusing(target: &Target) -> (Target, &'static [usize]) {
    let (device, dtypes) = (target.device.clone(), &target.dtypes[1..]);
    let sizes: &[_] = if target.is_cuda() { &[16, 64, 80, 96, 128, 192, 256] } else { &[16] };
    for &dtype in dtypes {
        sizes.iter().for_each(|&size| assert_eq!(slow_attention(&device, dtype, size), None));
    }
    (Target { device, dtypes }, sizes)
}

fn fused_attention_keeps_to_each_example(target: &Target) {
    let (target, sizes) = fusing(target);
    let (lengths, tiles) = ([5, 1, 58, 75, 11, 130, 1, 19], AttentionTiles::default());
    let near = Reach { window: Some(21), alibi: true, ..Default::default() };
    check_attention(&target, [2, 150, 3, 16], &lengths, near, 0.25, tiles);
    for &size in sizes {
        check_attention(&target, [2, 150, 1, size], &lengths, Reach::default(), 0.0, tiles);
    }
}

/// 16-bit heads that tensor cores take, at lengths that end within a tile and on its edge.
fn fused_attention_matches_reference(target: &Target) {
    let mut cases = vec![([2, 75, 2, 32], 0.25), ([1, 128, 1, 32], 0.25), ([1, 1, 2, 32], 0.25)];
    let (target, sizes) = fusing(target);
    cases.extend(sizes[1..].iter().map(|&size| ([2, 200, 3, size], 0.0)));
    for (shape, probability) in cases {
        check_attention(
            &target,
            shape,
            &[],
            Reach::default(),
            probability,
            AttentionTiles::default(),
        );
    }
    let near = Reach { window: Some(21), alibi: true, ..Default::default() };
    check_attention(&target, [1, 130, 3, 16], &[], near, 0.0, AttentionTiles::default());
}

fn attention_survives_scores_beyond_fp16(target: &Target) {
    let device = &target.device;
    let value = random([1, 8, 1, 32], 0, DType::F16, device);
    let large = Tensor::full([1, 8, 1, 64], 150, (device, DType::F16));
    let qkv = Tensor::cat(vec![large, value], 3).autodiff().require_grad();
    let output = causal_attention(
        qkv.clone(),
        Reach::default(),
        None,
        Dropout::NONE,
        AttentionTiles::default(),
    );
    // Equal scores: the last position gets the mean of all values.
    let mean = values(&random([1, 8, 1, 32], 0, DType::F32, &Device::flex()).mean_dim(1));
    assert_close(&values(&output)[7 * 32..], &mean, tolerance(DType::F16), "output");
    let gradients = backward_from(output, random([1, 8, 1, 32], 1, DType::F16, device));
    assert!(values(&qkv.grad(&gradients).unwrap()).iter().all(|grad| grad.is_finite()));
}
