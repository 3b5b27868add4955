//! The division of a corpus into training, validation and test documents.

use std::fmt;
use std::ops::Range;

use rand_mt::Mt;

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

/// Where a split departs from GPT-NeoX's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HoldOut {
    /// Whether the held-out documents come from all over the corpus, and not from its end.
    pub shuffled: bool,
    /// The most documents for validation, and for the test. Training takes the rest.
    pub limit: Option<usize>,
}

impl HoldOut {
    /// As [`split`], within the limit.
    pub(crate) fn ranges(self, documents: usize, shares: [f64; 3]) -> [Range<usize>; 3] {
        let ranges = split(documents, shares);
        let Some(limit) = self.limit else { return ranges };
        let test_start = ranges[2].end - ranges[2].len().min(limit);
        let valid_start = test_start - ranges[1].len().min(limit);
        [0..valid_start, valid_start..test_start, test_start..ranges[2].end]
    }

    /// The documents in an order that puts the held-out ones in their [ranges](Self::ranges), unless
    /// they are there already.
    ///
    /// Each is drawn from its own stretch of the corpus, so a file that is sorted by label gives every
    /// label its share, and one whose labels take turns is not sampled in step with them. The run's
    /// seed has no say, so that runs with different seeds score the same documents.
    pub(crate) fn order(self, documents: usize, shares: [f64; 3]) -> Option<Vec<u32>> {
        let [train, validation, test] = self.ranges(documents, shares);
        if !self.shuffled || train.len() == documents {
            return None;
        }
        let (mut order, mut generator) = (Vec::from_iter(0..documents as u32), Mt::new(0));
        for Range { start, end } in [test, validation] {
            let (count, mut held) = ((end - start) as u64, Vec::new());
            let mut kept = 0;
            for stretch in 0..count {
                let [first, last] =
                    [stretch, stretch + 1].map(|it| (it * end as u64 / count) as usize);
                let drawn = first + generator.next_u32() as usize % (last - first);
                held.push(order[drawn]);
                for at in (first..last).filter(|&at| at != drawn) {
                    order[kept] = order[at];
                    kept += 1;
                }
            }
            order[start..end].copy_from_slice(&held);
        }
        Some(order)
    }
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
    fn a_shuffled_split_has_every_document_once_and_draws_from_every_stretch() {
        let (hold_out, shares) = (HoldOut { shuffled: true, limit: None }, [8.0, 1.0, 1.0]);
        let mut order = hold_out.order(300, shares).unwrap();
        assert!(order[270..].iter().zip(0..).all(|(document, stretch)| document / 10 == stretch));
        for label in 0..3 {
            let sorted = order[240..270].iter().filter(|&it| it / 100 == label).count();
            let in_turns = order[240..270].iter().filter(|&it| it % 3 == label).count();
            assert!((9..=11).contains(&sorted) && in_turns >= 5, "{sorted} {in_turns}");
        }
        order.sort_unstable();
        assert!(order.into_iter().eq(0..300));
        assert_eq!(hold_out.order(300, [1.0, 0.0, 0.0]), None);
    }

    #[test]
    fn training_takes_what_is_over_the_limit() {
        let hold_out = HoldOut { shuffled: false, limit: Some(20) };
        assert_eq!(hold_out.ranges(1000, [89.0, 10.0, 1.0]), [0..970, 970..990, 990..1000]);
    }

    #[test]
    fn meaningless_shares_count_as_zero() {
        assert_eq!(split(5, [0.0, -1.0, f64::NAN]), [0..0, 0..0, 0..0]);
        assert_eq!(split(5, [1.0, f64::INFINITY, 0.0]), [0..5, 5..5, 5..5]);
    }
}
