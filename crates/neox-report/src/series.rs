//! Figures by step, and two ways to shorten them.

/// A step and its figure.
pub(crate) type Point = (u64, f64);

/// The lowest and the highest point in each of about `stretches` stretches, and both ends. Unlike
/// every nth point, this keeps each spike.
pub(crate) fn extremes(points: &[Point], stretches: usize) -> Vec<Point> {
    let by_value = |a: &&Point, b: &&Point| a.1.total_cmp(&b.1);
    let mut kept: Vec<Point> = split(points, stretches)
        .flat_map(|stretch| [stretch.iter().min_by(by_value), stretch.iter().max_by(by_value)])
        .chain([points.first(), points.last()])
        .flatten()
        .copied()
        .collect();
    kept.sort_by_key(|&(step, _)| step);
    kept.dedup();
    kept
}

/// The mean of each of about `stretches` stretches, at its middle step.
pub(crate) fn means(points: &[Point], stretches: usize) -> Vec<Point> {
    let mean = |stretch: &[Point]| {
        let sum: f64 = stretch.iter().map(|&(_, value)| value).sum();
        (stretch[stretch.len() / 2].0, sum / stretch.len() as f64)
    };
    split(points, stretches).map(mean).collect()
}

/// At most `stretches` parts, whose lengths differ by one at most.
pub(crate) fn split<T>(items: &[T], stretches: usize) -> impl Iterator<Item = &[T]> {
    let count = stretches.min(items.len());
    (0..count).map(move |n| &items[n * items.len() / count..(n + 1) * items.len() / count])
}

/// `ours` less `theirs`, at the steps that both have. Both are in the order of their steps.
pub(crate) fn difference(ours: &[Point], theirs: &[Point]) -> Vec<Point> {
    let less_theirs = |&(step, value): &Point| {
        let place = theirs.binary_search_by_key(&step, |&(step, _)| step).ok()?;
        Some((step, value - theirs[place].1))
    };
    ours.iter().filter_map(less_theirs).collect()
}

/// The middle value, or the lower of the two in the middle.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable_by(middle, f64::total_cmp).1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_a_spike_a_dip_and_both_ends() {
        let mut points: Vec<Point> = (1..=100_003).map(|step| (step, (step % 7) as f64)).collect();
        (points[54_320].1, points[54_321].1) = (50.0, -50.0);
        let kept = extremes(&points, 500);
        assert!(kept.len() <= 1002 && kept.is_sorted_by(|a, b| a.0 < b.0));
        for point in [points[0], (54_321, 50.0), (54_322, -50.0), points[100_002]] {
            assert!(kept.contains(&point), "{point:?}");
        }
    }

    #[test]
    fn a_short_series_is_left_as_it_is() {
        let points = [(1, 3.0), (2, 1.0), (4, 2.0)];
        assert_eq!((extremes(&points, 3), means(&points, 3)), (points.to_vec(), points.to_vec()));
        assert_eq!(means(&points, 1), [(2, 2.0)]);
        assert!(extremes(&[], 3).is_empty() && means(&[], 3).is_empty());
    }

    #[test]
    fn a_difference_pairs_steps_and_not_places() {
        let (ours, theirs) = ([(1, 5.0), (3, 7.0), (4, 1.0)], [(1, 4.0), (2, 0.0), (3, 9.0)]);
        assert_eq!(difference(&ours, &theirs), [(1, 1.0), (3, -2.0)]);
    }
}
