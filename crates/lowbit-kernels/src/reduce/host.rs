use burn::backend::Flex;
use burn::tensor::{DType, TensorData};
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::ReduceKernels;
use crate::host::{CHUNK, Floats, TASK, dense, math, vectorized};

/// Rows per task of a column sum.
const BAND: usize = 128;

impl ReduceKernels for Flex {
    fn sum_columns(x: FlexTensor, dtype: DType) -> FlexTensor {
        let ([rows, columns], x) = (x.layout().shape().dims(), dense(x));
        let x = Floats::of(&x);
        let band_sums = |first: usize| {
            let (mut sums, mut values) = (vec![0.0; columns], vec![0.0; columns]);
            for row in first..rows.min(first + BAND) {
                vectorized(
                    #[inline(always)]
                    || {
                        x.widen_inline(row * columns, &mut values);
                        math::add(&mut sums, &values);
                    },
                );
            }
            sums
        };
        let bands: Vec<_> = (0..rows).into_par_iter().step_by(BAND).map(band_sums).collect();
        let mut totals = vec![0.0; columns];
        for sums in &bands {
            math::add(&mut totals, sums);
        }
        FlexTensor::from_data(TensorData::new(totals, [columns]).convert_dtype(dtype))
    }
}

pub fn sum_squares(tensors: Vec<FlexTensor>) -> FlexTensor {
    let count = tensors.len();
    FlexTensor::from_data(TensorData::new(tensors.into_iter().map(squares).collect(), [count]))
}

fn squares(x: FlexTensor) -> f32 {
    let x = dense(x);
    let x = Floats::of(&x);
    let task_sum = |first: usize| {
        let (mut sum, mut values) = (0.0, [0.0; CHUNK]);
        for start in (first..x.len().min(first + TASK)).step_by(CHUNK) {
            let values = &mut values[..CHUNK.min(x.len() - start)];
            x.prefetch(start + 2 * CHUNK, CHUNK);
            x.widen(start, values);
            sum += f64::from(vectorized(
                #[inline(always)]
                || math::dot(values, values),
            ));
        }
        sum
    };
    // Collected before they are added: rayon's own sum groups terms by who stole what.
    let sums: Vec<f64> = (0..x.len()).into_par_iter().step_by(TASK).map(task_sum).collect();
    sums.iter().sum::<f64>() as f32
}
