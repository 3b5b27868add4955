//! Attention on Flex. A thread takes a head's tile through all of its products, so the scores stay
//! in its cache and results go straight to their place in the output.

mod head;

use burn::backend::Flex;
use burn::tensor::{Shape, Tensor};
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::reach::Masks;
use crate::autodiff::{raw, with_backward};
use crate::host::{Floats, FloatsMut, Matrix, MatrixMut, dense, empty, empty_like, ranges};
use head::{Gradients, Head, QUERIES, RowSums, Sums};

pub fn attention(qkv: Tensor<4>, masks: Masks) -> Tensor<4> {
    let saved = qkv.clone().inner().try_into_primitive::<Flex>().expect("this backend has kernels");
    let output = Tensor::from_primitive::<Flex>(forward(saved.clone(), &masks));
    with_backward(output, [qkv.into_dispatch()], move |grad| {
        let grad = grad.try_into_primitive::<Flex>().expect("gradients stay on their backend");
        [raw(Tensor::<4>::from_primitive::<Flex>(backward(saved, grad, &masks)))]
    })
}

/// `[batch, positions, heads, head size]`, from `qkv` with three times the head size.
fn forward(qkv: FlexTensor, masks: &Masks) -> FlexTensor {
    let ([batch, positions, count, width], qkv) = (qkv.layout().shape().dims(), dense(qkv));
    let mut output = empty(Shape::new([batch, positions, count, width / 3]), qkv.dtype());
    let mut tasks = Vec::new();
    for (head, mut output) in heads(&qkv, masks).zip(by_head_mut(&mut output)) {
        let tiles = ranges(positions, QUERIES);
        tasks.extend(tiles.map(|tile| (head, output.take_rows(tile.len()), tile)));
    }
    tasks
        .into_par_iter()
        .with_max_len(1)
        .for_each(|(head, output, tile)| head.forward(tile, output));
    output
}

/// The gradient of `qkv`, given the output's.
fn backward(qkv: FlexTensor, grad: FlexTensor, masks: &Masks) -> FlexTensor {
    let [batch, positions, count, width] = qkv.layout().shape().dims();
    let (qkv, grad) = (dense(qkv), dense(grad));
    let mut output = empty_like(&qkv, qkv.dtype());
    let inputs: Vec<_> = heads(&qkv, masks).zip(by_head(&grad)).collect();
    let (grad_queries, grad_rest) = by_head_mut(&mut output)
        .map(|mut all| (all.take_columns(width / 3), [all.take_columns(width / 3), all]))
        .unzip();
    let mut sums = vec![RowSums::default(); batch * count * positions];
    let pass = Backward { inputs: &inputs, sums: &mut sums, grad_queries, grad_rest, positions };
    // Whole heads take five products for each tile, and tiles on their own take seven.
    let turns = (batch * count).next_multiple_of(rayon::current_num_threads());
    if 5 * turns <= 7 * batch * count || positions <= QUERIES {
        pass.by_heads();
    } else {
        pass.by_tiles();
    }
    output
}

/// Every list has one entry for each head of each sample. Both ways of sharing the work out sum in
/// the same order, and give the same bits.
struct Backward<'a> {
    inputs: &'a [(Head<'a>, Matrix<'a>)],
    sums: &'a mut [RowSums],
    grad_queries: Vec<MatrixMut<'a>>,
    grad_rest: Vec<[MatrixMut<'a>; 2]>,
    positions: usize,
}

impl Backward<'_> {
    fn by_heads(self) {
        let Self { inputs, sums, grad_queries, grad_rest, positions } = self;
        let tasks = (inputs, sums.par_chunks_mut(positions), grad_queries, grad_rest);
        tasks.into_par_iter().with_max_len(1).for_each(|((head, grad), sums, queries, rest)| {
            let gradients = Gradients { queries: Some(queries), keys_and_values: Some(rest) };
            head.backward(*grad, [0..positions, 0..positions], Sums::Find(sums), gradients);
        });
    }

    /// For more threads than heads: first the gradient of each tile of queries, then that of each
    /// tile of keys and values.
    fn by_tiles(self) {
        let Self { inputs, sums, grad_queries, grad_rest, positions } = self;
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
            let gradients = Gradients { queries: Some(output), keys_and_values: None };
            head.backward(*grad, [tile, 0..positions], Sums::Find(sums), gradients);
        });

        let mut tasks = Vec::new();
        for ((input, sums), mut outputs) in inputs.iter().zip(sums.chunks(positions)).zip(grad_rest)
        {
            tasks.extend(ranges(positions, QUERIES).map(|tile| {
                (input, outputs.each_mut().map(|output| output.take_rows(tile.len())), tile, sums)
            }));
        }
        tasks.into_par_iter().with_max_len(1).for_each(|((head, grad), outputs, tile, sums)| {
            let gradients = Gradients { queries: None, keys_and_values: Some(outputs) };
            let queries = head.queries_of(&tile);
            let sums = Sums::Given(&sums[queries.clone()]);
            head.backward(*grad, [queries, tile], sums, gradients);
        });
    }
}

fn heads<'a>(qkv: &'a FlexTensor, masks: &'a Masks) -> impl Iterator<Item = Head<'a>> {
    let &Masks { reach, ref boundaries, dropout } = masks;
    let count = qkv.layout().shape()[2];
    by_head(qkv).enumerate().map(move |(index, matrix)| {
        let [positions, width] = matrix.shape();
        let [queries, keys, values] =
            [0, 1, 2].map(|part| matrix.columns(part * width / 3..(part + 1) * width / 3));
        Head {
            queries,
            keys,
            values,
            dtype: qkv.dtype(),
            reach,
            extents: boundaries.as_ref().map(|it| it.of_sample(index / count)),
            slope: reach.slope(index % count, count),
            dropout,
            first_mask_row: index * positions,
        }
    })
}

/// Each head of each sample of a dense `[batch, positions, heads, width]`.
fn by_head(tensor: &FlexTensor) -> impl Iterator<Item = Matrix<'_>> {
    let [batch, positions, heads, width] = tensor.layout().shape().dims();
    let all = Matrix::new(Floats::of(tensor), heads * width);
    ranges(batch * positions, positions).flat_map(move |rows| {
        ranges(heads * width, width).map(move |columns| all.rows(rows.clone()).columns(columns))
    })
}

fn by_head_mut(tensor: &mut FlexTensor) -> impl Iterator<Item = MatrixMut<'_>> {
    let [_, positions, heads, width] = tensor.layout().shape().dims();
    let all = MatrixMut::new(FloatsMut::of(tensor), heads * width);
    all.tiles([positions, width]).map(|(head, _)| head)
}
