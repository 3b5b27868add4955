use burn::backend::Flex;
use burn::tensor::DType;
use burn_flex::FlexTensor;

use super::CrossEntropyKernels;
use crate::host::{Rows, by_rows, dense, empty_like, math, row_length};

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
}
