use burn::backend::Flex;
use burn_flex::FlexTensor;

use super::{GroupedKernels, Groups};
use crate::host::{Floats, Rows, by_rows, dense, empty, math, row_length};

/// For each query, key and value of a row by head, where it starts in a grouped row.
fn sources(groups: Groups) -> Vec<usize> {
    let of_head = |head: usize| {
        let key = groups.queries + head / groups.sharing();
        [head, key, key + groups.keys].map(|index| index * groups.size)
    };
    (0..groups.queries).flat_map(of_head).collect()
}

impl GroupedKernels for Flex {
    fn spread_groups(qkv: FlexTensor, groups: Groups) -> FlexTensor {
        let (mut output, qkv) =
            (empty(groups.by_head(qkv.layout().shape()), qkv.dtype()), dense(qkv));
        let [from, to] = [&qkv, &output].map(row_length);
        let (qkv, sources) = (Floats::of(&qkv), sources(groups));
        by_rows([Rows::write(&mut output, to)], |row, [values], _| {
            for (part, source) in values.chunks_exact_mut(groups.size).zip(&sources) {
                qkv.widen(row * from + source, part);
            }
        });
        output
    }

    fn sum_groups(grad: FlexTensor, groups: Groups) -> FlexTensor {
        let (mut output, grad) =
            (empty(groups.grouped(grad.layout().shape()), grad.dtype()), dense(grad));
        let [from, to] = [&grad, &output].map(row_length);
        let (grad, sources) = (Floats::of(&grad), sources(groups));
        by_rows(
            [Rows::write(&mut output, to)],
            #[inline(always)]
            |row, [sums], scratch| {
                let part = &mut scratch[..groups.size];
                sums.fill(0.0);
                for (index, &source) in sources.iter().enumerate() {
                    grad.widen(row * from + index * groups.size, part);
                    math::add(&mut sums[source..], part);
                }
            },
        );
        output
    }
}
