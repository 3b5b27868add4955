use burn::backend::Flex;
use burn::tensor::DType;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{ABSENT, CrossEntropyKernels, SUMMARY};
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

    fn summarize_rows(logits: FlexTensor, targets: FlexTensor, first: usize) -> FlexTensor {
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
                let logit = logits.get((target as usize).wrapping_sub(first));
                summary.copy_from_slice(&[max, sum, logit.copied().unwrap_or(ABSENT)]);
            },
        );
        summaries
    }

    fn merge_summaries(summaries: FlexTensor, rows: usize) -> (FlexTensor, FlexTensor) {
        let summaries = dense(summaries);
        let summaries: &[[f32; SUMMARY]] =
            summaries.as_slice().expect("they are FP32").as_chunks().0;
        let [mut losses, mut totals] = [rows, 2 * rows].map(|len| empty([len].into(), DType::F32));
        by_rows(
            [Rows::write(&mut losses, 1), Rows::write(&mut totals, 2)],
            |row, [loss, totals], _| {
                let by_run = summaries[row..].iter().step_by(rows);
                let max = by_run.clone().map(|it| it[0]).fold(f32::MIN, f32::max);
                let sum: f32 = by_run.clone().map(|it| it[1] * (it[0] - max).exp()).sum();
                let logit = by_run.map(|it| it[2]).find(|&logit| logit != ABSENT);
                loss[0] = (max - logit.unwrap_or(f32::NAN)) + sum.ln();
                totals.copy_from_slice(&[max, sum]);
            },
        );
        (losses, totals)
    }

    fn gradient_rows(
        logits: FlexTensor,
        targets: FlexTensor,
        totals: FlexTensor,
        first: usize,
        gains: FlexTensor,
        dtype: DType,
    ) -> FlexTensor {
        let (mut grad, classes) = (empty_like(&logits, dtype), row_length(&logits));
        let [logits, targets, totals, gains] = [logits, targets, totals, gains].map(dense);
        let logits: &[f32] = logits.as_slice().expect("logits are dense FP32");
        let targets: &[i32] = targets.as_slice().expect("targets are dense I32");
        let gains: &[f32] = gains.as_slice().expect("gains are dense FP32");
        let totals: &[[f32; 2]] = totals.as_slice().expect("they are FP32").as_chunks().0;
        by_rows(
            [Rows::write(&mut grad, classes)],
            #[inline(always)]
            |row, [values], _| {
                let ([max, sum], gain) = (totals[row], gains[row]);
                let (own, _) = math::exponentiate(&logits[row * classes..][..classes], 1.0, values);
                math::multiply(values, gain * (own - max).exp() / sum);
                if let Some(value) = values.get_mut((targets[row] as usize).wrapping_sub(first)) {
                    *value -= gain;
                }
            },
        );
        grad
    }
}
