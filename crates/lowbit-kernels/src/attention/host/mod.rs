//! Attention on Flex. A thread takes a head's tile through all of its products, so the scores stay
//! in its cache and results go straight to their place in the output.

mod head;

use burn::backend::Flex;
use burn::tensor::{Shape, Tensor};
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{Boundaries, Heads, Setup};
use crate::autodiff::{raw, with_backward};
use crate::host::{Floats, FloatsMut, Matrix, MatrixMut, dense, empty, empty_like, math, ranges};
use head::{Head, QUERIES, RowSums, Shares, Sums, Wanted};

pub fn attention(qkv: Tensor<3>, setup: Setup, boundaries: Option<Boundaries>) -> Tensor<3> {
    let saved = qkv.clone().inner().try_into_primitive::<Flex>().expect("this backend has kernels");
    let output = Tensor::from_primitive::<Flex>(forward(saved.clone(), setup, boundaries.as_ref()));
    with_backward(output, [qkv.into_dispatch()], move |grad| {
        let grad = grad.try_into_primitive::<Flex>().expect("gradients stay on their backend");
        let grad = backward(saved, grad, setup, boundaries.as_ref());
        [raw(Tensor::<3>::from_primitive::<Flex>(grad))]
    })
}

fn forward(qkv: FlexTensor, setup: Setup, boundaries: Option<&Boundaries>) -> FlexTensor {
    let ([batch, positions, _], qkv) = (qkv.layout().shape().dims(), dense(qkv));
    let (count, size) = (setup.heads.queries(), setup.heads.size());
    let mut output = empty(Shape::new([batch, positions, count * size]), qkv.dtype());
    let tasks: Vec<_> =
        heads(&qkv, setup, boundaries).zip(by_head_mut(&mut output, size)).collect();
    tasks.into_par_iter().with_max_len(1).for_each(|(head, mut output)| {
        let all = 0..positions;
        let runs = [head.packed_for_dots(head.keys, &all), head.packed_for_mix(head.values, &all)];
        let tiles: Vec<_> =
            ranges(positions, QUERIES).map(|it| (output.take_rows(it.len()), it)).collect();
        tiles
            .into_par_iter()
            .with_max_len(1)
            .for_each(|(output, tile)| head.forward(tile, &runs, output));
    });
    output
}

/// The gradient of `qkv`, given the output's.
fn backward(
    qkv: FlexTensor,
    grad: FlexTensor,
    setup: Setup,
    boundaries: Option<&Boundaries>,
) -> FlexTensor {
    let ([batch, positions, _], layout) = (qkv.layout().shape().dims(), setup.heads);
    let (qkv, grad, count) = (dense(qkv), dense(grad), batch * layout.queries());
    let mut output = empty_like(&qkv, qkv.dtype());
    let inputs: Vec<_> =
        heads(&qkv, setup, boundaries).zip(by_head(&grad, layout.size())).collect();
    let (grad_queries, grad_rest) = parts_mut(&mut output, layout);
    let (sums, sharing) = (&mut vec![RowSums::default(); count * positions], layout.sharing());
    let pass = Backward { inputs: &inputs, sums, grad_queries, grad_rest, sharing, positions };
    // Whole heads take five products for each tile, and tiles on their own take seven.
    let turns = count.next_multiple_of(rayon::current_num_threads());
    if 5 * turns <= 7 * count || positions <= QUERIES {
        pass.by_heads();
    } else {
        pass.by_tiles();
    }
    output
}

/// Both ways of sharing the work out sum in the same order, and give the same bits. In both, a
/// head of queries is a task of its own, since there may be fewer heads of keys than threads.
struct Backward<'a> {
    /// One for each head of queries of each sample, as in `grad_queries`.
    inputs: &'a [(Head<'a>, Matrix<'a>)],
    sums: &'a mut [RowSums],
    grad_queries: Vec<MatrixMut<'a>>,
    /// Those of a key and a value, for each run of `sharing` inputs.
    grad_rest: Vec<[MatrixMut<'a>; 2]>,
    sharing: usize,
    positions: usize,
}

impl Backward<'_> {
    fn by_heads(self) {
        let Self { inputs, sums, grad_queries, grad_rest, sharing, positions } = self;
        let heads = (inputs, sums.par_chunks_mut(positions), grad_queries).into_par_iter();
        heads.chunks(sharing).zip(grad_rest).with_max_len(1).for_each(|(group, outputs)| {
            let shares = group.into_par_iter().map(|((head, grad), sums, queries)| {
                let wanted = Wanted { queries: Some(queries), shares: true };
                head.backward(*grad, [0..positions, 0..positions], Sums::Find(sums), wanted)
            });
            write_sums(shares, outputs);
        });
    }

    /// For more threads than heads: first the gradient of each tile of queries, then that of each
    /// tile of keys and values.
    fn by_tiles(self) {
        let Self { inputs, sums, grad_queries, grad_rest, sharing, positions } = self;
        let mut tasks = Vec::new();
        for ((input, sums), mut output) in
            inputs.iter().zip(sums.chunks_mut(positions)).zip(grad_queries)
        {
            let tiles = ranges(positions, QUERIES).zip(sums.chunks_mut(QUERIES));
            tasks.extend(
                tiles.map(|(tile, sums)| (input, output.take_rows(tile.len()), tile, sums)),
            );
        }
        tasks.into_par_iter().with_max_len(1).for_each(|((head, grad), output, tile, sums)| {
            let wanted = Wanted { queries: Some(output), shares: false };
            head.backward(*grad, [tile, 0..positions], Sums::Find(sums), wanted);
        });

        let mut tasks = Vec::new();
        let groups = inputs.chunks(sharing).zip(sums.chunks(sharing * positions));
        for (group, mut outputs) in groups.zip(grad_rest) {
            tasks.extend(ranges(positions, QUERIES).map(|tile| {
                (group, outputs.each_mut().map(|output| output.take_rows(tile.len())), tile)
            }));
        }
        tasks.into_par_iter().with_max_len(1).for_each(|((inputs, sums), outputs, tile)| {
            let group = (inputs, sums.par_chunks(positions)).into_par_iter();
            let shares = group.map(|((head, grad), sums)| {
                let (queries, wanted) =
                    (head.queries_of(&tile), Wanted { queries: None, shares: true });
                head.backward(
                    *grad,
                    [queries.clone(), tile.clone()],
                    Sums::Given(&sums[queries]),
                    wanted,
                )
            });
            write_sums(shares, outputs);
        });
    }
}

/// Adds the shares in the order of their heads, whichever thread found them, and rounds once.
fn write_sums(shares: impl IndexedParallelIterator<Item = Shares>, outputs: [MatrixMut; 2]) {
    let mut shares: Vec<_> = shares.with_max_len(1).collect();
    let (totals, others) = shares.split_first_mut().expect("a key has a query");
    for (part, (total, mut output)) in totals.iter_mut().zip(outputs).enumerate() {
        others.iter().for_each(|other| math::add(total, &other[part]));
        for (row, values) in total.chunks_exact(output.shape()[1]).enumerate() {
            output.row(row).narrow(0, values);
        }
    }
}

/// Each head of queries of each sample.
fn heads<'a>(
    qkv: &'a FlexTensor,
    Setup { heads, scoring, reach, dropout }: Setup,
    boundaries: Option<&'a Boundaries>,
) -> impl Iterator<Item = Head<'a>> {
    let ([batch, positions, width], count) = (qkv.layout().shape().dims(), heads.queries());
    let all = Matrix::new(Floats::of(qkv), width);
    (0..batch * count).map(move |index| {
        let (sample, head) = (index / count, index % count);
        let rows = all.rows(sample * positions..(sample + 1) * positions);
        let [queries, keys, values] =
            heads.columns(head).map(|first| rows.columns(first..first + heads.size()));
        Head {
            queries,
            keys,
            values,
            dtype: qkv.dtype(),
            scoring,
            reach,
            extents: boundaries.map(|it| it.of_sample(sample)),
            slope: reach.slope(head, count),
            dropout,
            first_mask_row: reach.place(index, count) * positions,
        }
    })
}

/// The queries of a dense `qkv`, and its keys with their values, a sample after another.
fn parts_mut(qkv: &mut FlexTensor, heads: Heads) -> (Vec<MatrixMut<'_>>, Vec<[MatrixMut<'_>; 2]>) {
    let (size, mut queries, mut rest) = (heads.size(), Vec::new(), Vec::new());
    let mut parts: Vec<_> = by_head_mut(qkv, size).map(Some).collect();
    for sample in parts.chunks_mut(heads.width() / size) {
        let mut take = |column: usize| sample[column / size].take().expect("parts do not overlap");
        for head in 0..heads.queries() {
            let [query, key, value] = heads.columns(head);
            queries.push(take(query));
            if head.is_multiple_of(heads.sharing()) {
                rest.push([take(key), take(value)]);
            }
        }
    }
    (queries, rest)
}

/// Each run of `size` columns of each sample of a dense `[batch, positions, width]`.
fn by_head(tensor: &FlexTensor, size: usize) -> impl Iterator<Item = Matrix<'_>> {
    let [batch, positions, width] = tensor.layout().shape().dims();
    let all = Matrix::new(Floats::of(tensor), width);
    ranges(batch * positions, positions).flat_map(move |rows| {
        ranges(width, size).map(move |columns| all.rows(rows.clone()).columns(columns))
    })
}

fn by_head_mut(tensor: &mut FlexTensor, size: usize) -> impl Iterator<Item = MatrixMut<'_>> {
    let [_, positions, width] = tensor.layout().shape().dims();
    let all = MatrixMut::new(FloatsMut::of(tensor), width);
    all.tiles([positions, size]).map(|(head, _)| head)
}
