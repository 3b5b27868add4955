use burn::backend::Flex;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::rule::{Rule, update};
use super::{AdamKernels, Moments, Weights};
use crate::DynamicMap::{Signed, Unsigned};
use crate::blockwise::BLOCK_SIZE;
use crate::blockwise::host::{decode, encode};
use crate::host::{Floats, FloatsMut, TASK, dense, slice_mut, vectorized};

/// One task's part of the weights.
struct WeightPart<'a> {
    weight: FloatsMut<'a>,
    master: Option<&'a mut [f32]>,
}

/// One task's part of the moments; the first, then the second.
enum MomentPart<'a> {
    Float([&'a mut [f32]; 2]),
    Blockwise { codes: [&'a mut [u8]; 2], scales: [&'a mut [f32]; 2] },
}

fn weight_parts(weights: &mut Weights<Flex>) -> Vec<WeightPart<'_>> {
    let (weight, mut masters) = match weights {
        Weights::Alone { weight } => (weight, None),
        Weights::Mastered { weight, master } => (weight, Some(slice_mut(master).chunks_mut(TASK))),
    };
    let part = |weight| WeightPart { weight, master: masters.as_mut().and_then(Iterator::next) };
    FloatsMut::of(weight).chunks(TASK).map(part).collect()
}

fn moment_parts(moments: &mut Moments<Flex>) -> Vec<MomentPart<'_>> {
    fn pairs<'a, E: burn::tensor::Element + bytemuck::Pod>(
        first: &'a mut FlexTensor,
        second: &'a mut FlexTensor,
        length: usize,
    ) -> impl Iterator<Item = [&'a mut [E]; 2]> {
        slice_mut(first)
            .chunks_mut(length)
            .zip(slice_mut(second).chunks_mut(length))
            .map(Into::into)
    }
    match moments {
        Moments::Float { first, second } => {
            pairs(first, second, TASK).map(MomentPart::Float).collect()
        }
        Moments::Blockwise { first_codes, first_scales, second_codes, second_scales } => {
            pairs(first_codes, second_codes, TASK)
                .zip(pairs(first_scales, second_scales, TASK / BLOCK_SIZE))
                .map(|(codes, scales)| MomentPart::Blockwise { codes, scales })
                .collect()
        }
    }
}

#[inline(always)]
fn update_block(
    rule: Rule,
    weights: &mut [f32],
    grads: &[f32],
    first: &mut [f32],
    second: &mut [f32],
) {
    for (((weight, &grad), first), second) in weights.iter_mut().zip(grads).zip(first).zip(second) {
        (*weight, *first, *second) = update(&rule, *weight, grad, *first, *second);
    }
}

#[inline(always)]
fn update_part(
    rule: Rule,
    mut part: WeightPart,
    mut moments: MomentPart,
    grad: Floats,
    grad_offset: usize,
) {
    let mut buffers = [[0.0; BLOCK_SIZE]; 4];
    let len = part.weight.len();
    for (block, start) in (0..len).step_by(BLOCK_SIZE).enumerate() {
        let span = start..len.min(start + BLOCK_SIZE);
        let [grads, widened, first, second] =
            buffers.each_mut().map(|buffer| &mut buffer[..span.len()]);
        grad.widen(grad_offset + start, grads);
        let weights = match &mut part.master {
            Some(master) => &mut master[span.clone()],
            None => {
                part.weight.widen(start, widened);
                widened
            }
        };
        match &mut moments {
            MomentPart::Float([first, second]) => {
                update_block(rule, weights, grads, &mut first[span.clone()], &mut second[span]);
            }
            MomentPart::Blockwise { codes, scales } => {
                decode(Signed, &codes[0][span.clone()], scales[0][block], first);
                decode(Unsigned, &codes[1][span.clone()], scales[1][block], second);
                update_block(rule, weights, grads, first, second);
                scales[0][block] = encode(Signed, first, &mut codes[0][span.clone()]);
                scales[1][block] = encode(Unsigned, second, &mut codes[1][span]);
            }
        }
        part.weight.narrow(start, weights);
    }
}

impl AdamKernels for Flex {
    fn adam_update(
        weights: Weights<Self>,
        moments: Moments<Self>,
        grad: FlexTensor,
        rule: Rule,
    ) -> (Weights<Self>, Moments<Self>) {
        let (mut weights, mut moments, grad) =
            (weights.map(dense), moments.map(dense), dense(grad));
        let grad = Floats::of(&grad);
        let tasks = weight_parts(&mut weights).into_par_iter().zip(moment_parts(&mut moments));
        tasks.enumerate().for_each(|(task, (weights, moments))| {
            vectorized(
                #[inline(always)]
                || update_part(rule, weights, moments, grad, task * TASK),
            );
        });
        (weights, moments)
    }
}
