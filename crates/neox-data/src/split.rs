//! The division of a corpus into training, validation and test documents.

use std::fmt;
use std::ops::Range;

/// A part of a data set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Split {
    /// What is trained on.
    Train,
    /// What is scored as a run goes on.
    Validation,
    /// What is scored once, at the end.
    Test,
}

impl Split {
    /// In the order of the shares of [`split`].
    pub const ALL: [Self; 3] = [Self::Train, Self::Validation, Self::Test];
}

impl fmt::Display for Split {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(["training", "validation", "test"][*self as usize])
    }
}

/// Divides `documents` into contiguous training, validation and test ranges, as GPT-NeoX does.
///
/// `shares` are relative. Each part is rounded on its own, ties to even, and the training range
/// absorbs the rounding error. A range may be empty. A share that is negative or not finite counts
/// as zero, and if all do, every range is empty.
pub fn split(documents: usize, shares: [f64; 3]) -> [Range<usize>; 3] {
    let shares = shares.map(|share| if share.is_finite() { share.max(0.0) } else { 0.0 });
    let total: f64 = shares.iter().sum();
    if total == 0.0 {
        return [0..0, 0..0, 0..0];
    }
    let count = |share: f64| (share / total * documents as f64).round_ties_even() as usize;
    // Upstream shifts every boundary until the last meets the end, which is to count from the end.
    let test_start = documents.saturating_sub(count(shares[2]));
    let valid_start = test_start.saturating_sub(count(shares[1]));
    [0..valid_start, valid_start..test_start, test_start..documents]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_split_rounds_each_part() {
        let usual = [969.0, 30.0, 1.0];
        assert_eq!(split(1000, usual), [0..969, 969..999, 999..1000]);
        assert_eq!(split(60, usual), [0..58, 58..60, 60..60]);
        assert_eq!(split(1, usual), [0..1, 1..1, 1..1]);
    }

    #[test]
    fn ties_go_to_even_and_training_absorbs_the_error() {
        // 5, 2.5 and 2.5 round to a sum of 9; 3, 1.5 and 1.5 to a sum of 7.
        assert_eq!(split(10, [2.0, 1.0, 1.0]), [0..6, 6..8, 8..10]);
        assert_eq!(split(6, [2.0, 1.0, 1.0]), [0..2, 2..4, 4..6]);
    }

    #[test]
    fn no_boundary_falls_before_the_first_document() {
        assert_eq!(split(3, [0.0, 1.0, 1.0]), [0..0, 0..1, 1..3]);
    }

    #[test]
    fn meaningless_shares_count_as_zero() {
        assert_eq!(split(5, [0.0, -1.0, f64::NAN]), [0..0, 0..0, 0..0]);
        assert_eq!(split(5, [1.0, f64::INFINITY, 0.0]), [0..5, 5..5, 5..5]);
    }
}
