//! Collectives from MPI's two plain moves, a bounded round at a time.
//!
//! MPI has no 16-bit floats to add. Each rank is sent its shard of every other's tensor, and adds
//! those in FP32 and in the order of the ranks: a sum is rounded once, and is the same in every run.
//! The traffic is that of a ring.

use std::ops::Range;

use burn::tensor::{DType, Element, TensorData};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use lowbit_kernels::Collective;

use super::engine::Wire;

/// The bytes that a rank receives in one round. It keeps the buffers small, and MPI's counts
/// within 31 bits.
const ROUND: usize = 4 << 20;
/// Elements that are widened at a time, which keeps them in the L1 cache.
const CHUNK: usize = 1 << 10;

pub fn exchange(wire: &Wire, own: &[u8]) -> Vec<Vec<u8>> {
    let mut lengths = vec![[0; 8]; wire.size()];
    wire.all_gather(&(own.len() as u64).to_le_bytes(), lengths.as_flattened_mut());
    let lengths: Vec<_> = lengths.into_iter().map(|len| u64::from_le_bytes(len) as usize).collect();
    let mut all: Vec<_> = lengths.iter().map(|&len| Vec::with_capacity(len)).collect();
    for round in rounds(&[lengths.iter().fold(0, |a, &b| b.max(a))], ROUND.div_ceil(wire.size())) {
        let (range, mut sent) = (round[0].1.clone(), Vec::new());
        push_padded(&mut sent, own, range.clone());
        let mut received = vec![0; sent.len() * wire.size()];
        wire.all_gather(&sent, &mut received);
        for ((bytes, part), &len) in all.iter_mut().zip(received.chunks(sent.len())).zip(&lengths) {
            bytes.extend(&part[..clip(range.clone(), len).len()]);
        }
    }
    all
}

pub fn run(wire: &Wire, operation: Collective, mut bucket: Vec<TensorData>) -> Vec<TensorData> {
    for alike in bucket.chunk_by_mut(|a, b| a.dtype() == b.dtype()) {
        match alike[0].dtype() {
            DType::F32 => run_as::<f32>(wire, operation, alike),
            DType::F16 => run_as::<f16>(wire, operation, alike),
            DType::BF16 => run_as::<bf16>(wire, operation, alike),
            other => panic!("a collective takes FP32, FP16 or BF16, and not {other:?}"),
        }
    }
    bucket
}

fn run_as<F: Float>(wire: &Wire, operation: Collective, bucket: &mut [TensorData]) {
    let ranks = wire.size();
    let mut tensors: Vec<&mut [F]> =
        bucket.iter_mut().map(|data| data.as_mut_slice().expect("it has that type")).collect();
    // A whole sum overwrites its terms.
    let apart = tensors.iter().filter(|_| operation != Collective::Sum);
    let mut outputs: Vec<_> =
        apart.map(|x| vec![F::zeroed(); operation.output_len(x.len(), ranks)]).collect();
    let shard_len =
        |len: usize| if operation == Collective::Gather { len } else { len.div_ceil(ranks) };
    let shards: Vec<_> = tensors.iter().map(|x| shard_len(x.len())).collect();

    let (mut sent, mut received, mut own) = (Vec::new(), Vec::new(), Vec::new());
    for round in rounds(&shards, (ROUND / size_of::<F>()).div_ceil(ranks)) {
        // Each piece of the round, in the shard of each of the first `count` ranks.
        let pieces = |count| {
            let all = (0..count).flat_map(|rank| round.iter().map(move |piece| (rank, piece)));
            all.map(|(rank, (index, range))| {
                let start = rank * shards[*index];
                (*index, start + range.start..start + range.end)
            })
        };
        sent.clear();
        for (index, range) in pieces(if operation == Collective::Gather { 1 } else { ranks }) {
            push_padded(&mut sent, tensors[index], range);
        }
        if operation == Collective::Gather {
            std::mem::swap(&mut own, &mut sent);
        } else {
            received.resize(sent.len(), F::zeroed());
            wire.all_to_all(cast_slice(&sent), cast_slice_mut(&mut received));
            own.resize(sent.len() / ranks, F::zeroed());
            add(&received, &mut own);
        }
        let (mut results, count) = if operation == Collective::SumPart {
            (&own[..], 1)
        } else {
            received.resize(own.len() * ranks, F::zeroed());
            wire.all_gather(cast_slice(&own), cast_slice_mut(&mut received));
            (&received[..], ranks)
        };
        for (index, range) in pieces(count) {
            let output = outputs.get_mut(index).map_or(&mut *tensors[index], Vec::as_mut_slice);
            let values = results.split_off(..range.len()).expect("the round has them");
            let range = clip(range, output.len());
            output[range.clone()].copy_from_slice(&values[..range.len()]);
        }
    }
    for (data, output) in bucket.iter_mut().zip(outputs) {
        let shape = [output.len()];
        *data = TensorData::new(output, shape);
    }
}

/// Cuts runs of these `lengths` into rounds of `room` elements: each a list of pieces, by run.
fn rounds(lengths: &[usize], room: usize) -> Vec<Vec<(usize, Range<usize>)>> {
    let (mut rounds, mut left) = (Vec::<Vec<_>>::new(), 0);
    for (index, &len) in lengths.iter().enumerate() {
        let mut start = 0;
        while start < len {
            if left == 0 {
                rounds.push(Vec::new());
                left = room;
            }
            let end = len.min(start + left);
            rounds.last_mut().expect("there is one").push((index, start..end));
            (start, left) = (end, left - (end - start));
        }
    }
    rounds
}

fn clip(range: Range<usize>, len: usize) -> Range<usize> {
    range.start.min(len)..range.end.min(len)
}

/// Appends that `range` of `values`, with zeros for what lies past their end.
fn push_padded<T: Pod>(buffer: &mut Vec<T>, values: &[T], range: Range<usize>) {
    let len = buffer.len() + range.len();
    buffer.extend_from_slice(&values[clip(range, values.len())]);
    buffer.resize(len, T::zeroed());
}

/// `terms` is one run as long as `sums` from each rank.
fn add<F: Float>(terms: &[F], sums: &mut [F]) {
    let (len, mut widened) = (sums.len(), [0.0; CHUNK]);
    for (chunk, sums) in sums.chunks_mut(CHUNK).enumerate() {
        let (totals, widened) = (&mut [0.0; CHUNK][..sums.len()], &mut widened[..sums.len()]);
        for run in terms.chunks(len) {
            F::widen(&run[chunk * CHUNK..][..sums.len()], widened);
            totals.iter_mut().zip(&*widened).for_each(|(total, term)| *total += term);
        }
        F::narrow(totals, sums);
    }
}

trait Float: Element + Pod {
    fn widen(values: &[Self], wide: &mut [f32]);
    fn narrow(wide: &[f32], values: &mut [Self]);
}

impl Float for f32 {
    fn widen(values: &[Self], wide: &mut [f32]) {
        wide.copy_from_slice(values);
    }

    fn narrow(wide: &[f32], values: &mut [Self]) {
        values.copy_from_slice(wide);
    }
}

macro_rules! halves {
    ($($half:ty),+) => {$(
        impl Float for $half {
            fn widen(values: &[Self], wide: &mut [f32]) {
                values.convert_to_f32_slice(wide);
            }

            fn narrow(wide: &[f32], values: &mut [Self]) {
                values.convert_from_f32_slice(wide);
            }
        }
    )+};
}
halves!(f16, bf16);
