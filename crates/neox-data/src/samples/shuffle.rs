//! NumPy's legacy shuffle, which fixes GPT-NeoX's sample order.

use rand_mt::Mt;

/// Shuffles as `numpy.random.RandomState.shuffle` does, for fewer than 2^32 items.
pub(crate) fn shuffle<T>(items: &mut [T], generator: &mut Mt) {
    for last in (1..items.len()).rev() {
        // NumPy masks and rejects; a modulo or a multiply-shift would give another order.
        let mask = usize::MAX >> last.leading_zeros();
        let chosen = loop {
            let draw = generator.next_u32() as usize & mask;
            if draw <= last {
                break draw;
            }
        };
        items.swap(last, chosen);
    }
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
}
