//! Between a whole tensor's bytes and those of the runs of it that one rank holds.

use std::ops::Range;

use burn::tensor::TensorData;
use lowbit_kernels::{Grain, Ranks};

/// The bytes that arrive at a time, so that no rank holds all the parts beside the whole.
const ROUND: usize = 4 << 20;

/// Where the bytes of each run lie in each plane: in the whole, and in the part.
fn places(
    runs: &[Range<usize>],
    Grain { planes, elements, bytes }: Grain,
    [whole, part]: [usize; 2],
) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    (0..planes).flat_map(move |plane| {
        let mut next = plane * part / planes;
        runs.iter().filter(|run| !run.is_empty()).map(move |run| {
            assert!(run.start.is_multiple_of(elements), "a run begins with a block");
            let start = plane * whole / planes + run.start / elements * bytes;
            let len = run.len().div_ceil(elements) * bytes;
            next += len;
            (start..start + len, next - len..next)
        })
    })
}

/// The `len` bytes of a part, with zeros after its `runs`.
pub(crate) fn extract(whole: &[u8], runs: &[Range<usize>], grain: Grain, len: usize) -> Vec<u8> {
    let mut part = vec![0; len];
    for (from, to) in places(runs, grain, [whole.len(), len]) {
        part[to].copy_from_slice(&whole[from]);
    }
    part
}

/// The whole, from the `own` part of each of `ranks`, if this rank wants it and so gives its `shape`.
pub(crate) fn assemble(
    ranks: &dyn Ranks,
    own: &TensorData,
    runs_of: impl Fn(usize) -> Vec<Range<usize>>,
    grain: Grain,
    shape: Option<Vec<usize>>,
) -> Option<TensorData> {
    // A tensor made from a vector of bytes would be copied, to align it.
    let mut whole = shape.map(|shape| TensorData::full_dtype(shape, 0, own.dtype()));
    TensorData::with_bytes_mut(&mut whole, |mut whole| {
        let whole = whole.pop().map_or(&mut [][..], |bytes| bytes);
        receive(ranks, own.as_bytes(), runs_of, grain, whole);
    });
    whole
}

fn receive(
    ranks: &dyn Ranks,
    own: &[u8],
    runs_of: impl Fn(usize) -> Vec<Range<usize>>,
    grain: Grain,
    whole: &mut [u8],
) {
    let len = whole.len();
    let mut lengths = vec![0.0; ranks.size()];
    lengths[ranks.rank()] = own.len() as f64;
    let lengths: Vec<_> = ranks.sum_numbers(&lengths).into_iter().map(|it| it as usize).collect();
    let places_of = |(rank, &part)| places(&runs_of(rank), grain, [len, part]).collect::<Vec<_>>();
    let places: Vec<_> = lengths.iter().enumerate().filter(|_| len > 0).map(places_of).collect();

    let piece_len = ROUND.div_ceil(ranks.size());
    for start in (0..lengths.into_iter().fold(0, usize::max)).step_by(piece_len) {
        let piece = own[start.min(own.len())..(start + piece_len).min(own.len())].to_vec();
        for (piece, places) in ranks.exchange(piece).into_iter().zip(&places) {
            let (first, end) =
                (places.partition_point(|it| it.1.end <= start), start + piece.len());
            for (to, from) in places[first..].iter().take_while(|it| it.1.start < end) {
                let (low, high) = (from.start.max(start), from.end.min(end));
                whole[to.start + low - from.start..][..high - low]
                    .copy_from_slice(&piece[low - start..high - start]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use lowbit_kernels::Alone;

    use super::*;

    #[test]
    fn runs_that_lie_across_rounds_come_back_to_their_places() {
        let (plane, grain) = (3 * ROUND, Grain { planes: 2, elements: 1, bytes: 1 });
        let runs = [5..ROUND - 9, ROUND..ROUND + 20, 2 * ROUND..plane - 1];
        let kept = |index: usize| runs.iter().any(|run| run.contains(&(index % plane)));
        let whole: Vec<_> =
            (0..2 * plane).map(|i| u8::from(kept(i)) * (1 + i % 251) as u8).collect();
        let part = extract(&whole, &runs, grain, 2 * runs.iter().map(Range::len).sum::<usize>());
        let part = TensorData::from(&part[..]);
        let assembled = |shape| assemble(&Alone, &part, |_| runs.to_vec(), grain, shape);
        assert!(assembled(Some(vec![2 * plane])).unwrap().as_bytes() == whole);
        assert!(assembled(None).is_none());
    }
}
