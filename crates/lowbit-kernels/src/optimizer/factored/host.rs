use burn::backend::Flex;
use burn::tensor::{DType, TensorData};
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::mean::{Averaging, advanced, denominator};
use super::{BAND, FactoredKernels};
use crate::host::{Floats, Rows, by_rows, dense, empty, math, slice_mut, to_vec, vectorized};
use crate::optional::Optional;

impl FactoredKernels for Flex {
    fn square_marginals(x: FlexTensor) -> (FlexTensor, FlexTensor) {
        let ([rows, columns], x) = (x.layout().shape().dims(), dense(x));
        let x = Floats::of(&x);
        let mut of_rows = empty([rows].into(), DType::F32);
        let mut of_bands = empty([rows.div_ceil(BAND), columns].into(), DType::F32);
        let bands = slice_mut::<f32>(&mut of_bands).par_chunks_mut(columns);
        bands.zip(slice_mut::<f32>(&mut of_rows).par_chunks_mut(BAND)).enumerate().for_each_init(
            || vec![0.0; columns],
            |values, (band, (of_columns, of_rows))| {
                of_columns.fill(0.0);
                for (row, of_row) in (band * BAND..).zip(of_rows) {
                    x.widen(row * columns, values);
                    vectorized(
                        #[inline(always)]
                        || {
                            values.iter_mut().for_each(|value| *value *= *value);
                            math::add(of_columns, values);
                            *of_row = math::sum(values);
                        },
                    );
                }
            },
        );
        (of_rows, of_bands)
    }

    fn advance_marginals(
        old: FlexTensor,
        rows: FlexTensor,
        columns: FlexTensor,
        total: FlexTensor,
        _gate: Optional<Self>,
        k: Averaging,
    ) -> (FlexTensor, FlexTensor) {
        let [mut means, rows, columns, total] = [old, rows, columns, total].map(to_vec);
        let [height, width] = [rows.len() as f32, columns.len() as f32];
        let sums = [(&rows, width), (&columns, height), (&total, height * width)];
        let sums =
            sums.into_iter().flat_map(|(sums, count)| sums.iter().map(move |&it| (it, count)));
        for (mean, (sum, count)) in means.iter_mut().zip(sums) {
            *mean = advanced(&k, *mean, sum, count, k.gradient);
        }
        let of_all = denominator(&k, means[means.len() - 1]);
        let gain = |(place, &mean): (usize, &f32)| {
            (if place < rows.len() { k.gradient } else { of_all }) / denominator(&k, mean)
        };
        let (gains, len) = (means.iter().enumerate().map(gain).collect(), means.len());
        [means, gains].map(|values| FlexTensor::from_data(TensorData::new(values, [len]))).into()
    }

    fn apply_gains(x: FlexTensor, gains: FlexTensor, bound: f32) -> FlexTensor {
        let ([rows, columns], mut x, gains) = (x.layout().shape().dims(), dense(x), to_vec(gains));
        let (of_rows, of_columns) = gains.split_at(rows);
        by_rows(
            [Rows::update(&mut x, columns)],
            #[inline(always)]
            |row, [values], _| {
                let of_row = of_rows[row];
                for (value, of_column) in values.iter_mut().zip(of_columns) {
                    *value = (*value * of_row * of_column).clamp(-bound, bound);
                }
            },
        );
        x
    }
}
