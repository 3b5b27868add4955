//! Attention, forward and backward, against the same maths in plain Burn operations on FP64.

use burn::module::{Param, ParamId};
use burn::tensor::activation::softmax;
use burn::tensor::{DType, Device, Tensor};
use burn_lowbit::nn::{self, AttentionConfig, Sequences};
use burn_lowbit::parallel::TensorGroup;
use lowbit_kernels::*;

use crate::kernels::{check, constant, mask, parts};
use crate::support::*;

on_every_backend!(
    attention_matches_reference_at_any_tiling,
    attention_keeps_to_its_window_and_slopes,
    attention_keeps_to_each_example,
    attention_shares_keys_and_caps_scores,
    attention_survives_scores_beyond_fp16,
    the_layer_takes_a_head_size_a_scale_a_cap_and_head_norms,
);
// The other backends have no fused kernel, and would take the tiled form again.
on_backends!(
    flex, cuda:
    fused_attention_matches_reference,
    fused_attention_keeps_to_each_example,
    fused_attention_turns_queries_and_keys,
    fused_attention_shares_keys_and_caps_scores
);

/// One call of attention.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub samples: usize,
    pub length: usize,
    pub heads: Heads,
    pub scoring: Scoring,
    pub reach: Reach,
    /// The lengths of the examples, through all samples; with none, each sample is one.
    pub examples: &'a [u32],
    pub dropout: f64,
    pub tiles: AttentionTiles,
}

impl Case<'_> {
    pub fn new([samples, length]: [usize; 2], [queries, keys, size]: [usize; 3]) -> Self {
        Self {
            samples,
            length,
            heads: Heads::new(queries, keys, size),
            scoring: Scoring::standard(size),
            reach: Reach::default(),
            examples: &[],
            dropout: 0.0,
            tiles: AttentionTiles::default(),
        }
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.samples * self.length, self.heads.width()]
    }

    fn noise(&self) -> Dropout {
        Dropout::new(self.dropout, RandomKey::new(3))
    }

    pub fn fused(&self, x: Tensor<2>) -> Tensor<2> {
        let Self { samples, length, heads, scoring, reach, examples, tiles, .. } = *self;
        let bounds = (!examples.is_empty())
            .then(|| Boundaries::new(&positions(examples), length, &x.device()));
        let qkv = x.reshape([samples, length, heads.width()]);
        causal_attention(qkv, heads, scoring, reach, bounds.as_ref(), self.noise(), tiles)
            .flatten(0, 1)
    }

    pub fn plain(&self, x: Tensor<2>) -> Tensor<2> {
        self.mix(parts(x, self.samples, self.heads))
    }

    fn mix(&self, parts: [Tensor<4>; 3]) -> Tensor<2> {
        let Self { samples, length, scoring, reach, .. } = *self;
        let (heads, positions) = (self.heads.queries(), positions(self.examples));
        // The paper's slopes for two heads or four, then every other one of twice as many.
        let slopes: &[i32] = if heads < 4 { &[4, 8, 2] } else { &[2, 4, 6, 8, 1, 3] };
        let slope = |head: usize| if reach.alibi { 0.5f32.powi(slopes[head]) } else { 0.0 };
        let fade = |i: usize| {
            let (head, query) = (i / length / length, i / length % length);
            let position =
                positions.get(head / heads * length + query).map_or(query, |&it| it as usize);
            match query.checked_sub(i % length) {
                Some(gap) if gap <= reach.window.unwrap_or(gap).min(position) => {
                    -slope(head % heads) * gap as f32
                }
                _ => -1e30,
            }
        };
        let shape = [samples, heads, length, length];
        let fades = constant((0..shape.iter().product()).map(fade).collect(), shape, &parts[0]);
        let kept = mask(self.noise(), (samples * heads * length) as u32, length as u32);
        let kept = constant(kept, shape, &parts[0]);
        let [q, k, v] = parts.clone().map(|part| {
            let own = |head| part.clone().narrow(1, head * part.dims()[1] / heads, 1);
            Tensor::cat((0..heads).map(own).collect(), 1)
        });
        let mut scores = q.matmul(k.transpose()) * scoring.scale;
        if let Some(cap) = scoring.cap {
            scores = (scores / cap).tanh() * cap;
        }
        let mixed = (softmax(scores + fades, 3) * kept).matmul(v);
        mixed.swap_dims(1, 2).reshape([samples * length, heads * self.heads.size()])
    }

    fn check(self, target: &Target) {
        check(target, [self.shape()], |[x]| self.fused(x * 2), |[x]| self.plain(x * 2));
    }
}

pub fn near(window: usize) -> Reach {
    Reach { window: Some(window), alibi: true, ..Default::default() }
}

fn attention_matches_reference_at_any_tiling(target: &Target) {
    for (queries, scores, dropout) in [(4, 1, 0.0), (4, 200, 0.25), (128, 1 << 20, 0.25)] {
        let tiles = AttentionTiles { queries, scores };
        Case { dropout, tiles, ..Case::new([3, 11], [2, 2, 4]) }.check(target);
    }
}

fn attention_keeps_to_its_window_and_slopes(target: &Target) {
    let tiles = AttentionTiles { queries: 4, scores: 1 };
    Case { reach: near(2), dropout: 0.25, tiles, ..Case::new([2, 11], [3, 3, 4]) }.check(target);
}

fn attention_keeps_to_each_example(target: &Target) {
    for (reach, scores) in [(Reach::default(), 1), (near(2), 1 << 20)] {
        let (examples, tiles) = (&[9, 1, 11, 3, 17, 7], AttentionTiles { queries: 8, scores });
        Case { reach, examples, dropout: 0.25, tiles, ..Case::new([2, 24], [3, 3, 4]) }
            .check(target);
    }
}

/// A cap of 1.5 flattens the larger scores, and one of 50 leaves tanh near 0.
fn attention_shares_keys_and_caps_scores(target: &Target) {
    for (keys, cap, scores) in
        [(3, None, 1), (2, Some(1.5), 1 << 20), (1, Some(50.0), 1), (6, Some(1.5), 1)]
    {
        Case {
            scoring: Scoring { scale: 0.7, cap },
            reach: near(9),
            examples: &[9, 1, 11, 3, 18],
            dropout: 0.25,
            tiles: AttentionTiles { queries: 8, scores },
            ..Case::new([2, 21], [6, keys, 5])
        }
        .check(target);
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

const EXAMPLES: &[u32] = &[5, 1, 58, 75, 11, 130, 1, 19];

fn fused_attention_keeps_to_each_example(target: &Target) {
    let (target, sizes) = fusing(target);
    let packed = |heads| Case { examples: EXAMPLES, ..Case::new([2, 150], heads) };
    let scoring = Scoring { scale: 0.3, cap: Some(1.5) };
    Case { scoring, reach: near(21), dropout: 0.25, ..packed([3, 1, 16]) }.check(&target);
    for &size in sizes {
        packed([1, 1, size]).check(&target);
    }
}

/// With 16 dimensions or more, tensor cores' kernels turn the queries, and the gradient back, themselves.
fn fused_attention_turns_queries_and_keys(target: &Target) {
    let (target, _) = fusing(target);
    let cases = [
        ([2, 2, 16], 16, &[][..]),
        ([4, 2, 64], 32, &[30, 40, 69, 1]),
        ([1, 1, 32], 8, &[]),
        ([1, 1, 128], 128, &[]),
    ];
    for (heads, dims, examples) in cases {
        let case = Case { examples, ..Case::new([2, 70], heads) };
        let places = match examples {
            [] => (0..70).cycle().take(140).collect(),
            _ => positions(examples),
        };
        let fused = |[x]: [Tensor<2>; 1]| {
            let (device, Case { heads, scoring, reach, tiles, .. }) = (x.device().inner(), case);
            let bounds = (!examples.is_empty()).then(|| Boundaries::new(&places, 70, &device));
            let table = RotaryTable::new(70, dims, 100.0, &device);
            let table = bounds
                .iter()
                .fold(table, |table, _| table.at(Tensor::from_data(&places[..], &device)));
            let placement = Placement { boundaries: bounds.as_ref(), rotary: Some(&table) };
            let qkv = x.reshape([2, 70, heads.width()]);
            causal_attention(qkv, heads, scoring, reach, placement, Dropout::NONE, tiles)
                .flatten(0, 1)
        };
        let pairs = dims / 2;
        let turn = |x: Tensor<4>| {
            let angle = |i: usize| {
                places[i / pairs] as f32 * 100f32.powf(-((i % pairs) as f32) / pairs as f32)
            };
            let [cos, sin] = [f32::cos, f32::sin].map(|wave| {
                constant((0..140 * pairs).map(angle).map(wave).collect(), [2, 1, 70, pairs], &x)
            });
            let [a, b] = [0, pairs].map(|first| x.clone().narrow(3, first, pairs));
            let turned = vec![a.clone() * cos.clone() - b.clone() * sin.clone(), b * cos + a * sin];
            let heads = x.dims()[1];
            x.slice_assign([0..2, 0..heads, 0..70, 0..dims], Tensor::cat(turned, 3))
        };
        check(&target, [case.shape()], fused, |[x]| {
            let [q, k, v] = parts(x, 2, case.heads);
            case.mix([turn(q), turn(k), v])
        });
    }
}

/// 16-bit heads that tensor cores take, at lengths that end within a tile and on its edge.
fn fused_attention_matches_reference(target: &Target) {
    let (target, sizes) = fusing(target);
    for (batch, heads) in [([2, 75], 2), ([1, 128], 1), ([1, 1], 2)] {
        Case { dropout: 0.25, ..Case::new(batch, [heads, heads, 32]) }.check(&target);
    }
    for &size in &sizes[1..] {
        Case::new([2, 200], [3, 3, size]).check(&target);
    }
    Case { reach: near(21), ..Case::new([1, 130], [3, 3, 16]) }.check(&target);
}

/// The keys' gradient takes another path at each of the wider sizes.
fn fused_attention_shares_keys_and_caps_scores(target: &Target) {
    let (target, _) = fusing(target);
    Case { examples: EXAMPLES, reach: near(70), ..Case::new([2, 150], [4, 2, 16]) }.check(&target);
    Case::new([1, 100], [3, 1, 64]).check(&target);
    Case::new([1, 70], [4, 2, 128]).check(&target);
    let scoring = Scoring { scale: 0.08, cap: Some(50.0) };
    Case { scoring, ..Case::new([1, 70], [2, 1, 256]) }.check(&target);
}

fn attention_survives_scores_beyond_fp16(target: &Target) {
    let device = &target.device;
    let value = random([1, 8, 32], 0, DType::F16, device);
    let large = Tensor::full([1, 8, 64], 150, (device, DType::F16));
    let qkv = Tensor::cat(vec![large, value], 2).autodiff().require_grad();
    let output = causal_attention(
        qkv.clone(),
        Heads::new(1, 1, 32),
        Scoring::standard(32),
        Reach::default(),
        None,
        Dropout::NONE,
        AttentionTiles::default(),
    );
    // Equal scores: the last position gets the mean of all values.
    let mean = values(&random([1, 8, 32], 0, DType::F32, &Device::flex()).mean_dim(1));
    assert_close(&values(&output)[7 * 32..], &mean, tolerance(DType::F16), "output");
    let gradients = backward_from(output, random([1, 8, 32], 1, DType::F16, device));
    assert!(values(&qkv.grad(&gradients).unwrap()).iter().all(|grad| grad.is_finite()));
}

fn param<const D: usize>(value: Tensor<D>) -> Param<Tensor<D>> {
    Param::initialized(ParamId::new(), value)
}

/// Four heads of 6 in a width of 10. Nothing turns the keys, so only a cap or a norm keeps their bias.
fn the_layer_takes_a_head_size_a_scale_a_cap_and_head_norms(target: &Target) {
    let target = Target { device: target.device.clone(), dtypes: &[DType::F32] };
    let case = |keys, cap| Case {
        scoring: Scoring { scale: 0.25, cap },
        ..Case::new([2, 7], [4, keys, 6])
    };
    let layer = |case: Case, weight, bias: Tensor<2>, dense| {
        let first = nn::Linear::new(param(weight), Some(param(bias.flatten(0, 1))));
        AttentionConfig::new(10, 4)
            .with_n_kv_heads(Some(case.heads.keys()))
            .with_d_head(Some(6))
            .with_score_scale(Some(0.25))
            .with_score_cap(case.scoring.cap.map(f64::from))
            .assemble(first, None, nn::Linear::new(param(dense), None), &TensorGroup::default())
    };
    let sequences = Sequences::new(0..7, None);

    let capped = case(2, Some(1.5));
    check(
        &target,
        [[14, 10], [48, 10], [1, 48], [10, 24]],
        |[x, weight, bias, dense]| layer(capped, weight, bias, dense).forward(x, &sequences, None),
        |[x, weight, bias, dense]| {
            capped.plain(x.matmul(weight.transpose()) + bias).matmul(dense.transpose())
        },
    );

    for case in [case(2, None), case(4, None)] {
        let fused = |[x, weight, bias, dense, q_gain, k_gain]: [Tensor<2>; 6]| {
            let [q_norm, k_norm] = [q_gain, k_gain].map(|gain| {
                nn::Norm::new(Standard::MeanSquare, 1e-3, Some(param(gain.flatten(0, 1))), None)
            });
            let layer = layer(case, weight, bias, dense).with_head_norms(q_norm, k_norm);
            layer.forward(x, &sequences, None)
        };
        let plain = |[x, weight, bias, dense, q_gain, k_gain]: [Tensor<2>; 6]| {
            let norm = |x: Tensor<4>, gain: Tensor<2>| {
                x.clone() / (x.square().mean_dim(3) + 1e-3).sqrt() * gain.unsqueeze()
            };
            let [q, k, v] = parts(x.matmul(weight.transpose()) + bias, 2, case.heads);
            case.mix([norm(q, q_gain), norm(k, k_gain), v]).matmul(dense.transpose())
        };
        let width = case.heads.width();
        check(&target, [[14, 10], [width, 10], [1, width], [10, 24], [1, 6], [1, 6]], fused, plain);
    }
}

/// As under LoRA, where the gains are frozen, and in a first block whose input has no gradient.
#[test]
fn head_norms_give_gradients_to_whichever_of_their_inputs_want_them() {
    let gradients = |tracked: [bool; 3]| {
        let device = Device::flex().autodiff();
        let inputs: [Tensor<2>; 3] = std::array::from_fn(|i| {
            let shape = [[5, 24], [1, 3], [1, 3]][i];
            random(shape, i as u64, DType::F32, &device).set_require_grad(tracked[i])
        });
        let [qkv, q_gain, k_gain] = inputs.clone();
        let output = map_queries_and_keys(qkv, Heads::new(4, 2, 3), |q| q * q_gain, |k| k * k_gain);
        let all = backward_from(output, random([5, 24], 9, DType::F32, &Device::flex()));
        inputs.map(|input| input.grad(&all).map(|grad| values(&grad)))
    };
    for (wanted, expected) in gradients([true; 3]).into_iter().enumerate() {
        assert_eq!(gradients([0, 1, 2].map(|i| i == wanted))[wanted], Some(expected.unwrap()));
    }
}
