use burn::backend::Flex;
use burn_flex::FlexTensor;

use super::{RotaryKernels, Turn};
use crate::Heads;
use crate::host::{Rows, by_rows, dense, row_length};

impl RotaryKernels for Flex {
    fn rotate(qkv: FlexTensor, table: FlexTensor, heads: Heads, turn: Turn) -> FlexTensor {
        let (width, Turn { direction, period }) = (heads.width(), turn);
        let (mut qkv, dims, table) = (dense(qkv), row_length(&table), dense(table));
        let table: &[f32] = table.as_slice().expect("the table is dense FP32");
        let queries = (0..heads.queries()).map(|head| heads.columns(head)[0]);
        let keys = (0..heads.queries()).step_by(heads.sharing()).map(|head| heads.columns(head)[1]);
        let turned: Vec<_> = queries.chain(keys).collect();
        by_rows(
            [Rows::update(&mut qkv, width)],
            #[inline(always)]
            |token, [values], _| {
                let (cosines, sines) = table[token % period * dims..][..dims].split_at(dims / 2);
                for &column in &turned {
                    let (first, second) = values[column..][..dims].split_at_mut(dims / 2);
                    for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cosines).zip(sines)
                    {
                        let sin = sin * direction;
                        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                    }
                }
            },
        );
        qkv
    }
}
