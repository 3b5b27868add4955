use burn::backend::Flex;
use burn_flex::FlexTensor;

use super::{GroupedKernels, rows_of};
use crate::Heads;
use crate::host::{Floats, Rows, by_rows, dense, empty, math, row_length};

/// For each query, key and value of a row by head, where it starts in a grouped row.
fn sources(heads: Heads) -> Vec<usize> {
    (0..heads.queries()).flat_map(|head| heads.columns(head)).collect()
}

impl GroupedKernels for Flex {
    fn spread_groups(qkv: FlexTensor, heads: Heads) -> FlexTensor {
        let (mut output, qkv) =
            (empty(rows_of(heads.ungrouped(), qkv.layout().shape()), qkv.dtype()), dense(qkv));
        let [from, to] = [&qkv, &output].map(row_length);
        let (qkv, sources) = (Floats::of(&qkv), sources(heads));
        by_rows([Rows::write(&mut output, to)], |row, [values], _| {
            for (part, source) in values.chunks_exact_mut(heads.size()).zip(&sources) {
                qkv.widen(row * from + source, part);
            }
        });
        output
    }

    fn sum_groups(grad: FlexTensor, heads: Heads) -> FlexTensor {
        let (mut output, grad) =
            (empty(rows_of(heads, grad.layout().shape()), grad.dtype()), dense(grad));
        let [from, to] = [&grad, &output].map(row_length);
        let (grad, sources) = (Floats::of(&grad), sources(heads));
        by_rows(
            [Rows::write(&mut output, to)],
            #[inline(always)]
            |row, [sums], scratch| {
                let part = &mut scratch[..heads.size()];
                sums.fill(0.0);
                for (index, &source) in sources.iter().enumerate() {
                    grad.widen(row * from + index * heads.size(), part);
                    math::add(&mut sums[source..], part);
                }
            },
        );
        output
    }
}
