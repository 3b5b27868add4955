//! The fused Adam step, and its adapter for Burn's optimizer trait.

use burn::module::Module;
use burn::nn::LinearConfig;
use burn::optim::{GradientsParams, Optimizer};
use burn::tensor::{DType, Device, Tensor};
use burn_lowbit::{AdamConfig, AdamState, BLOCK_SIZE, DynamicMap, StateFormat};

use crate::blockwise::nearest;
use crate::support::*;

on_every_backend!(
    steps_match_a_plain_reference_at_every_size,
    layout_does_not_change_a_step,
    decay_comes_before_the_update,
    a_step_leaves_clones_alone,
    weights_without_gradient_stay_put,
    burns_records_resume_exactly,
);

const FORMATS: [StateFormat; 2] = [StateFormat::Float32, StateFormat::Dynamic8];

fn config(format: StateFormat) -> AdamConfig {
    AdamConfig::new().with_state(format).with_min_quantized_len(0)
}

fn run<const D: usize>(
    config: AdamConfig,
    lr: f64,
    weight: Tensor<D>,
    grads: impl IntoIterator<Item = Tensor<D>>,
) -> (Tensor<D>, AdamState) {
    let adam = config.build().unwrap();
    let (weight, state) = grads
        .into_iter()
        .fold((weight, None), |(weight, state), grad| adam.step(lr, weight, grad, state));
    (weight, state.unwrap())
}

pub fn state_bytes(state: &AdamState) -> Vec<Vec<u8>> {
    state.tensors().iter().map(|(_, tensor)| tensor.to_data().as_bytes().to_vec()).collect()
}

/// Textbook AdamW in FP64, with lr 0.01 and weight decay 0.1.
fn reference(format: StateFormat, weights: &[f32], grads: &[Vec<f32>]) -> Vec<f32> {
    let mut weights: Vec<f64> = weights.iter().map(|&x| x.into()).collect();
    let (mut m, mut v) = (vec![0.0; weights.len()], vec![0.0; weights.len()]);
    for (grad, t) in grads.iter().zip(1..) {
        for (i, weight) in weights.iter_mut().enumerate() {
            m[i] = 0.9 * m[i] + 0.1 * f64::from(grad[i]);
            v[i] = 0.999 * v[i] + 0.001 * f64::from(grad[i]).powi(2);
            let update =
                m[i] / (1.0 - 0.9f64.powi(t)) / ((v[i] / (1.0 - 0.999f64.powi(t))).sqrt() + 1e-8);
            *weight = *weight * (1.0 - 0.01 * 0.1) - 0.01 * update;
        }
        if format == StateFormat::Dynamic8 {
            for (moment, map) in [(&mut m, DynamicMap::Signed), (&mut v, DynamicMap::Unsigned)] {
                for block in moment.chunks_mut(BLOCK_SIZE) {
                    let scale = block.iter().fold(f64::MIN_POSITIVE, |max, x| max.max(x.abs()));
                    for x in block {
                        *x = scale
                            * f64::from(
                                map.values()[usize::from(nearest(map, (*x / scale) as f32))],
                            );
                    }
                }
            }
        }
    }
    weights.iter().map(|&x| x as f32).collect()
}

fn steps_match_a_plain_reference_at_every_size(target: &Target) {
    for format in FORMATS {
        for len in [1, 255, 257, 4095, 4097] {
            // With 127/128 as every block's largest, no gradient lies exactly between two codes.
            let largest = 127.0 / 128.0;
            let untied =
                |(i, g): (usize, f32)| if i % BLOCK_SIZE == 0 { largest } else { g.max(-largest) };
            let grads: [Vec<f32>; 3] = [1, 2, 3]
                .map(|seed| noise(len, seed).into_iter().enumerate().map(untied).collect());
            let start = noise(len, 0);
            let expected = reference(format, &start, &grads);
            for &dtype in target.dtypes {
                let flat = |data: &Vec<f32>| tensor(data, [len], dtype, &target.device);
                let (weight, state) = run(
                    config(format).with_weight_decay(0.1),
                    0.01,
                    flat(&start),
                    grads.iter().map(flat),
                );
                assert_eq!(state.format(), format);
                let precise = match dtype {
                    DType::F32 => values(&weight),
                    _ => floats(&state.tensors()[0].1.to_data()),
                };
                assert_eq!(
                    values(&weight),
                    values(&flat(&precise)),
                    "the weight is its master, rounded"
                );
                // A moment that lies on a midpoint may round either way, and move one weight.
                let strays =
                    precise.iter().zip(&expected).filter(|(a, b)| (*a - *b).abs() > 1e-6).count();
                let what = format!("{format:?} {dtype:?} {len}");
                assert!(
                    strays <= if format == StateFormat::Dynamic8 { len / 500 } else { 0 },
                    "{what}: {strays}"
                );
                assert_close(&precise, &expected, 2e-4, &what);
            }
        }
    }
}

fn layout_does_not_change_a_step(target: &Target) {
    type View = fn(Tensor<2>) -> Tensor<2>;
    let transposed: View = |x| {
        tensor(&values(&x.clone().transpose()), [x.dims()[1], x.dims()[0]], x.dtype(), &x.device())
            .transpose()
    };
    let row_padded: View =
        |x| Tensor::cat(vec![x.clone(), x.clone() * 3], 1).narrow(1, 0, x.dims()[1]);
    let sliced: View = |x| {
        Tensor::cat(vec![x.clone() * 3, x.clone(), x.clone() * 5], 0).narrow(
            0,
            x.dims()[0],
            x.dims()[0],
        )
    };
    for format in FORMATS {
        for dtype in [DType::F32, DType::F16] {
            for shape in [[1, 1], [15, 17], [257, 1], [63, 65], [17, 241]] {
                let result = |view: View| {
                    let input = |seed| view(random(shape, seed, dtype, &target.device));
                    let (weight, state) = run(config(format), 0.01, input(0), [input(1), input(2)]);
                    (values(&weight), state_bytes(&state))
                };
                let expected = result(|x| x);
                for view in [transposed, row_padded, sliced] {
                    assert!(result(view) == expected, "{format:?} {dtype:?} {shape:?}");
                }
            }
        }
    }
}

fn decay_comes_before_the_update(target: &Target) {
    for format in FORMATS {
        let ones = || Tensor::<1>::ones([300], (&target.device, DType::F32));
        let (weight, _) = run(config(format).with_weight_decay(0.5), 0.1, ones(), [ones()]);
        assert_close(&values(&weight), &[0.85; 300], 1e-6, "weights");
    }
}

fn a_step_leaves_clones_alone(target: &Target) {
    for format in FORMATS {
        let input = |seed| random([600], seed, DType::F16, &target.device);
        let (weight, state) = run(config(format), 0.1, input(0), [input(1)]);
        let before = (values(&weight), state_bytes(&state));
        let (moved, _) = config(format).build().unwrap().step(
            0.1,
            weight.clone(),
            input(2),
            Some(state.clone()),
        );
        assert!(values(&moved) != before.0);
        assert!((values(&weight), state_bytes(&state)) == before);
    }
}

#[test]
fn a_host_step_reuses_the_weights_buffer() {
    let address = |weight: &Tensor<1>| {
        weight.clone().try_into_primitive::<burn::backend::Flex>().unwrap().bytes().as_ptr()
    };
    let input = |seed| random([5000], seed, DType::F16, &Device::flex());
    let weight = input(0);
    let before = address(&weight);
    assert_eq!(address(&run(AdamConfig::new(), 0.1, weight, [input(1)]).0), before);
}

fn weights_without_gradient_stay_put(target: &Target) {
    // Of the first block only the odd weights have gradients, and of the second none.
    let grad = |seed| {
        let data: Vec<f32> = noise(512, seed)
            .iter()
            .enumerate()
            .map(|(i, &g)| if i < 256 && i % 2 == 1 { g } else { 0.0 })
            .collect();
        tensor(&data, [512], DType::F32, &target.device)
    };
    let start = Tensor::<1>::ones([512], (&target.device, DType::F32));
    let (weight, _) = run(config(StateFormat::Dynamic8), 0.01, start, (0..50).map(grad));
    for (i, value) in values(&weight).into_iter().enumerate() {
        assert_eq!(value == 1.0, i >= 256 || i % 2 == 0, "weight {i}");
    }
}

fn burns_records_resume_exactly(target: &Target) {
    let device = target.device.clone().autodiff();
    let model = LinearConfig::new(64, 64).init(&device).fork(&device);
    let step = |model: burn::nn::Linear, optimizer: &mut burn::optim::ModuleOptimizer, seed| {
        let mut grads = GradientsParams::new();
        grads.register(model.weight.id, random([64, 64], seed, DType::F32, &target.device));
        grads.register(
            model.bias.as_ref().unwrap().id,
            random([64], seed, DType::F32, &target.device),
        );
        optimizer.step(0.01, model, grads)
    };
    let fresh = || AdamConfig::new().init().unwrap();
    let mut optimizer = fresh();
    let model = step(model, &mut optimizer, 1);
    let mut resumed = fresh().from_bytes(optimizer.into_bytes().unwrap()).unwrap();
    let next = |optimizer: &mut _| {
        let model = step(model.clone(), optimizer, 2);
        (values(&model.weight.val()), values(&model.bias.unwrap().val()))
    };
    let expected = next(&mut optimizer);
    assert!(next(&mut resumed) == expected);
    assert!(next(&mut fresh()) != expected, "the state matters");
}

#[test]
fn small_tensors_keep_32_bit_state_by_default() {
    let adam = AdamConfig::new().build().unwrap();
    assert_eq!([4095, 4096].map(|len| adam.format_for(len)), FORMATS);
}
