use burn::backend::Flex;
use burn_flex::FlexTensor;

use super::SoftCapKernels;
use crate::Scoring;
use crate::host::{CHUNK, Rows, by_rows, dense};

impl SoftCapKernels for Flex {
    fn cap_softly(x: FlexTensor, scoring: Scoring) -> FlexTensor {
        let mut x = dense(x);
        by_rows(
            [Rows::update(&mut x, CHUNK)],
            #[inline(always)]
            |_, [values], _| scoring.apply_cap(values),
        );
        x
    }

    fn cap_gradient(grad: FlexTensor, capped: FlexTensor, scoring: Scoring) -> FlexTensor {
        let (mut grad, capped) = (dense(grad), dense(capped));
        let capped: &[f32] = capped.as_slice().expect("logits are dense FP32");
        by_rows(
            [Rows::update(&mut grad, CHUNK)],
            #[inline(always)]
            |chunk, [grad], derivatives| {
                scoring.cap_derivatives(&capped[chunk * CHUNK..], derivatives);
                grad.iter_mut()
                    .zip(derivatives)
                    .for_each(|(grad, derivative)| *grad *= *derivative);
            },
        );
        grad
    }
}
