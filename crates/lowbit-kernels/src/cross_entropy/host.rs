use burn::backend::Flex;
use burn::tensor::DType;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{CrossEntropyKernels, SUMMARY};
use crate::host::{
    Rows, by_rows, dense, empty, empty_like, math, row_length, slice_mut, vectorized,
};

impl CrossEntropyKernels for Flex {
    fn cross_entropy_rows(
        logits: FlexTensor,
        targets: FlexTensor,
        gain: f32,
        dtype: DType,
    ) -> (FlexTensor, FlexTensor) {
        let (mut losses, mut grad) = (empty_like(&targets, DType::F32), empty_like(&logits, dtype));
        let (classes, logits, targets) = (row_length(&logits), dense(logits), dense(targets));
        let logits: &[f32] = logits.as_slice().expect("logits are dense FP32");
        let targets: &[i32] = targets.as_slice().expect("targets are dense I32");
        by_rows(
            [Rows::write(&mut grad, classes), Rows::write(&mut losses, 1)],
            #[inline(always)]
            |row, [values, loss], _| {
                let logits = &logits[row * classes..][..classes];
                let target = targets[row] as usize;
                let target_logit = logits.get(target).copied().unwrap_or(f32::NAN);
                let (max, sum) = math::exponentiate(logits, 1.0, values);
                loss[0] = (max - target_logit) + sum.ln();
                math::multiply(values, gain / sum);
                if let Some(value) = values.get_mut(target) {
                    *value -= gain;
                }
            },
        );
        (losses, grad)
    }

    fn summarize_rows(logits: FlexTensor, targets: FlexTensor) -> FlexTensor {
        let (classes, logits, targets) = (row_length(&logits), dense(logits), dense(targets));
        let logits: &[f32] = logits.as_slice().expect("logits are dense FP32");
        let targets: &[i32] = targets.as_slice().expect("targets are dense I32");
        let mut summaries = empty([SUMMARY * targets.len()].into(), DType::F32);
        let rows = slice_mut::<f32>(&mut summaries).par_chunks_mut(SUMMARY);
        rows.zip(logits.par_chunks(classes)).zip(targets).for_each_init(
            || vec![0.0; classes],
            |powers, ((summary, logits), &target)| {
                let (max, sum) = vectorized(
                    #[inline(always)]
                    || math::exponentiate(logits, 1.0, powers),
                );
                summary.copy_from_slice(&[max, sum, logits[target as usize % classes]]);
            },
        );
        summaries
    }

    fn finish_rows(
        logits: FlexTensor,
        targets: FlexTensor,
        summaries: FlexTensor,
        rank: usize,
        gain: f32,
        dtype: DType,
    ) -> (FlexTensor, FlexTensor) {
        let (mut losses, mut grad) = (empty_like(&targets, DType::F32), empty_like(&logits, dtype));
        let classes = row_length(&logits);
        let [logits, targets, summaries] = [logits, targets, summaries].map(dense);
        let logits: &[f32] = logits.as_slice().expect("logits are dense FP32");
        let targets: &[i32] = targets.as_slice().expect("targets are dense I32");
        let summaries: &[[f32; SUMMARY]] =
            summaries.as_slice().expect("they are FP32").as_chunks().0;
        by_rows(
            [Rows::write(&mut grad, classes), Rows::write(&mut losses, 1)],
            #[inline(always)]
            |row, [values, loss], _| {
                let (target, mut by_rank) =
                    (targets[row] as usize, summaries[row..].iter().step_by(targets.len()));
                let max = by_rank.clone().map(|it| it[0]).fold(f32::MIN, f32::max);
                let sum: f32 = by_rank.clone().map(|it| it[1] * (it[0] - max).exp()).sum();
                loss[0] =
                    (max - by_rank.nth(target / classes).map_or(f32::NAN, |it| it[2])) + sum.ln();
                let (own, _) = math::exponentiate(&logits[row * classes..][..classes], 1.0, values);
                math::multiply(values, gain * (own - max).exp() / sum);
                if let Some(value) = values.get_mut(target.wrapping_sub(rank * classes)) {
                    *value -= gain;
                }
            },
        );
        (losses, grad)
    }
}
