//! NumPy's legacy shuffle, which fixes GPT-NeoX's sample order.

use std::sync::OnceLock;

use foldhash::HashMap;
use rand_mt::Mt;

use crate::{Error, Result};

/// Following one entry through a shuffle takes the memory of about this many.
const COST_OF_FOLLOWING: usize = 16;
/// Swaps from one copy of the generator to the next.
const BLOCK_LEN: usize = 1 << 18;

/// Shuffles as `numpy.random.RandomState.shuffle` does, for fewer than 2^32 items.
pub(crate) fn shuffle<T>(items: &mut [T], generator: &mut Mt) {
    for last in (1..items.len()).rev() {
        items.swap(last, choose(last, generator));
    }
}

/// `0..period`, repeated to fill `len` entries.
pub(super) fn cycle(period: usize, len: usize) -> Result<Vec<u32>> {
    let mut entries = Vec::new();
    entries.try_reserve_exact(len).map_err(|_| {
        let cause = format!("there is not enough memory for a sample order of {len} entries");
        Error::TooManySamples(cause)
    })?;
    entries.extend((0..period as u32).cycle().take(len));
    Ok(entries)
}

/// `0..len`, shuffled.
pub(super) fn permutation(len: usize, generator: &mut Mt) -> Result<Vec<u32>> {
    let mut entries = cycle(len, len)?;
    shuffle(&mut entries, generator);
    Ok(entries)
}

/// A position up to `last`, which is not 0.
fn choose(last: usize, generator: &mut Mt) -> usize {
    // NumPy masks and rejects; a modulo or a multiply-shift would give another order.
    let mask = usize::MAX >> last.leading_zeros();
    loop {
        let draw = generator.next_u32() as usize & mask;
        if draw <= last {
            return draw;
        }
    }
}

/// `0..len`, shuffled. Of a long one, only the start that is wanted is held until more is asked
/// for, so that a short run's memory does not follow the size of its corpus.
pub(super) struct Permutation {
    len: usize,
    generator: Box<Mt>,
    start: Vec<u32>,
    whole: OnceLock<Vec<u32>>,
}

impl Permutation {
    pub(super) fn new(len: usize, wanted: usize, generator: Mt) -> Result<Self> {
        let generator = Box::new(generator);
        let mut permutation = Self { len, generator, start: Vec::new(), whole: OnceLock::new() };
        if wanted < len / COST_OF_FOLLOWING {
            permutation.start = start_of_shuffle(len, wanted, &permutation.generator);
        } else {
            permutation.whole()?;
        }
        Ok(permutation)
    }

    /// The memory that one takes, in entries.
    pub(super) fn entries(len: usize, wanted: usize) -> usize {
        len.min(wanted.saturating_mul(COST_OF_FOLLOWING))
    }

    pub(super) fn get(&self, index: usize) -> Result<u32> {
        self.start.get(index).map_or_else(|| Ok(self.whole()?[index]), |&entry| Ok(entry))
    }

    fn whole(&self) -> Result<&[u32]> {
        if let Some(whole) = self.whole.get() {
            return Ok(whole);
        }
        let whole = permutation(self.len, &mut self.generator.clone())?;
        Ok(self.whole.get_or_init(|| whole))
    }
}

/// The first `count` entries of `0..len` after [`shuffle`], found by undoing its swaps for those
/// entries alone. The generator cannot run backwards, so its draws are replayed a block at a time.
fn start_of_shuffle(len: usize, count: usize, generator: &Mt) -> Vec<u32> {
    let mut generator = generator.clone();
    let mut blocks = Vec::new();
    for first in (1..len).step_by(BLOCK_LEN).rev() {
        let block = first..len.min(first + BLOCK_LEN);
        blocks.push((block.clone(), generator.clone()));
        for last in block.rev() {
            choose(last, &mut generator);
        }
    }

    // For each position that holds one of the entries, where that entry ends up.
    let mut ends: HashMap<u32, u32> = (0..count as u32).map(|end| (end, end)).collect();
    for (block, mut generator) in blocks.into_iter().rev() {
        let draw = |last| choose(last, &mut generator) as u32;
        let draws: Vec<_> = block.clone().rev().map(draw).collect();
        for (last, chosen) in block.zip(draws.into_iter().rev()) {
            // A position from `count` up is first reached as `last`, and so is empty then.
            if let Some(end) = ends.remove(&chosen)
                && let Some(displaced) = ends.insert(last as u32, end)
            {
                ends.insert(chosen, displaced);
            }
        }
    }
    let mut start = vec![0; count];
    for (position, end) in ends {
        start[end as usize] = position;
    }
    start
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_shuffles_in_a_row_match_numpy() {
        // r = np.random.RandomState(1234); r.permutation(10), r.permutation(5)
        let mut generator = Mt::new(1234);
        let (mut ten, mut five) = ([0, 1, 2, 3, 4, 5, 6, 7, 8, 9], [0, 1, 2, 3, 4]);
        shuffle(&mut ten, &mut generator);
        shuffle(&mut five, &mut generator);
        assert_eq!(ten, [7, 2, 9, 1, 0, 8, 4, 5, 6, 3]);
        assert_eq!(five, [0, 4, 3, 2, 1]);
    }

    #[test]
    fn the_start_of_a_permutation_is_found_without_the_rest() {
        for (len, wanted) in [(32, 1), (1000, 61), (BLOCK_LEN + 1, 9), (2 * BLOCK_LEN + 77, 5000)] {
            let expected = permutation(len, &mut Mt::new(7)).unwrap();
            let permutation = Permutation::new(len, wanted, Mt::new(7)).unwrap();
            let first =
                |count| (0..count).map(|at| permutation.get(at).unwrap()).collect::<Vec<_>>();
            assert_eq!(first(wanted), expected[..wanted]);
            assert!(permutation.whole.get().is_none());
            assert!(first(len) == expected);
        }
    }
}
