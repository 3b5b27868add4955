use burn::backend::Flex;
use burn_flex::FlexTensor;

use super::RotaryKernels;
use crate::host::{Rows, by_rows, dense, row_length};

impl RotaryKernels for Flex {
    fn rotate(qkv: FlexTensor, table: FlexTensor, direction: f32) -> FlexTensor {
        let [_, positions, heads, width] = qkv.layout().shape().dims();
        let (mut qkv, dims, table) = (dense(qkv), row_length(&table), dense(table));
        let table: &[f32] = table.as_slice().expect("the table is dense FP32");
        by_rows(
            [Rows::update(&mut qkv, heads * width)],
            #[inline(always)]
            |token, [values], _| {
                let (cosines, sines) = table[token % positions * dims..][..dims].split_at(dims / 2);
                for head in values.chunks_exact_mut(width) {
                    for query_or_key in head.chunks_exact_mut(width / 3).take(2) {
                        let (first, second) = query_or_key.split_at_mut(dims / 2);
                        for (((a, b), cos), sin) in
                            first.iter_mut().zip(second).zip(cosines).zip(sines)
                        {
                            let sin = sin * direction;
                            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                        }
                    }
                }
            },
        );
        qkv
    }
}
