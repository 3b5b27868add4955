//! Whether a gap between two losses is more than seeds make by chance.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use statrs::distribution::{ContinuousCDF, StudentsT};

/// How often a gap that is only noise is called real.
const LEVEL: f64 = 0.05;

/// The final losses of one variant, by seed.
pub(crate) type Losses = BTreeMap<u32, f64>;

/// A two-sided t-test of a variant's loss against the baseline's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GapTest {
    /// Whether the runs were compared seed by seed.
    pub paired: bool,
    /// How many of the variant's runs went into it, and how many of the baseline's.
    pub seeds: [usize; 2],
    /// The variant's mean loss less the baseline's.
    pub gap: f64,
    /// Half the width of the gap's 95% confidence interval.
    pub margin: f64,
    /// The chance of a gap this large if the two were equally good.
    pub p_value: f64,
    /// Whether that interval holds 0.
    pub within_noise: bool,
}

impl GapTest {
    /// `None` if neither has a second seed.
    ///
    /// A seed fixes the first weights and the batches, whose luck cancels between two runs that
    /// share it. So two shared seeds make the test paired. Otherwise it is Welch's.
    pub(crate) fn of(ours: &Losses, baseline: &Losses) -> Option<Self> {
        let gaps = ours.iter().filter_map(|(seed, loss)| Some(loss - baseline.get(seed)?));
        let gaps = Sample::of(gaps.collect());
        if gaps.size >= 2.0 {
            let seeds = [gaps.size as usize; 2];
            return Self::new(true, seeds, gaps.mean, gaps.variance / gaps.size, gaps.size - 1.0);
        }
        let [a, b] = [ours, baseline].map(|losses| Sample::of(losses.values().copied().collect()));
        let (variance, freedom) = match (a.size >= 2.0, b.size >= 2.0) {
            (true, true) => {
                let (x, y) = (a.variance / a.size, b.variance / b.size);
                let freedom = (x + y).powi(2) / (x * x / (a.size - 1.0) + y * y / (b.size - 1.0));
                // It is NaN if nothing varies, and then does not matter.
                (x + y, freedom.max(1.0))
            }
            (false, false) => return None,
            // A lone run is taken to vary as the other side's do.
            (ours_vary, _) => {
                let Sample { variance, size, .. } = if ours_vary { a } else { b };
                (variance * (1.0 + 1.0 / size), size - 1.0)
            }
        };
        Self::new(false, [ours.len(), baseline.len()], a.mean - b.mean, variance, freedom)
    }

    /// `variance` is that of the estimate `gap`.
    fn new(paired: bool, seeds: [usize; 2], gap: f64, variance: f64, freedom: f64) -> Option<Self> {
        let t = StudentsT::new(0.0, 1.0, freedom).ok().filter(|_| (gap + variance).is_finite())?;
        let error = variance.sqrt();
        let p_value = if gap == 0.0 { 1.0 } else { 2.0 * t.sf(gap.abs() / error) };
        let margin = error * t.inverse_cdf(1.0 - LEVEL / 2.0);
        Some(Self { paired, seeds, gap, margin, p_value, within_noise: p_value >= LEVEL })
    }
}

#[derive(Clone, Copy)]
struct Sample {
    size: f64,
    mean: f64,
    variance: f64,
}

impl Sample {
    fn of(values: Vec<f64>) -> Self {
        let size = values.len() as f64;
        let mean = values.iter().sum::<f64>() / size;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        Self { size, mean, variance: squares / (size - 1.0) }
    }
}

#[cfg(test)]
mod tests {
    use statrs::distribution::Normal;

    use super::*;

    fn losses(first_seed: u32, values: &[f64]) -> Losses {
        (first_seed..).zip(values.iter().copied()).collect()
    }

    /// From scipy's `ttest_rel`, and `ttest_ind` without and with `equal_var`.
    #[test]
    fn each_kind_of_test_gives_scipys_margin_and_p_value() {
        let (ours, baseline) = ([2.11, 2.52, 1.93], losses(0, &[2.0, 2.4, 1.8, 2.1]));
        let cases = [
            (losses(0, &ours), true, [0.024841377, 0.002306808]),
            (losses(9, &ours), false, [0.602599314, 0.631178621]),
            (losses(9, &ours[..1]), false, [0.889520784, 0.908269511]),
        ];
        for (ours, paired, expected) in cases {
            let test = GapTest::of(&ours, &baseline).unwrap();
            assert_eq!((test.paired, test.within_noise), (paired, !paired));
            for (found, expected) in [test.margin, test.p_value].into_iter().zip(expected) {
                assert!((found - expected).abs() < 1e-8, "{test:?}");
            }
        }
    }

    #[test]
    fn one_seed_or_a_nan_tells_nothing_and_losses_that_never_vary_tell_all() {
        assert_eq!(GapTest::of(&losses(0, &[1.0]), &losses(0, &[9.0])), None);
        assert_eq!(GapTest::of(&losses(0, &[1.0, f64::NAN]), &losses(0, &[9.0; 2])), None);
        for (first_seed, loss) in [(0, 1.0), (0, 2.0), (5, 1.0), (5, 2.0)] {
            let test = GapTest::of(&losses(first_seed, &[loss; 2]), &losses(0, &[1.0; 2])).unwrap();
            assert_eq!((test.within_noise, test.margin), (loss == 1.0, 0.0));
        }
    }

    /// Seeds move both losses by 0.1, and each run has 0.01 of noise of its own.
    #[test]
    fn pure_noise_is_called_real_one_time_in_twenty_and_a_planted_gap_nearly_always() {
        let mut state = 1u64;
        let mut normal = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            Normal::standard().inverse_cdf((state >> 11) as f64 / (1u64 << 53) as f64)
        };
        let mut share_called_real = |gap: f64| {
            let is_real = |_: &u32| {
                let luck = [(); 3].map(|()| 2.0 + 0.1 * normal());
                let [ours, baseline] =
                    [gap, 0.0].map(|gap| losses(0, &luck.map(|it| it + gap + 0.01 * normal())));
                !GapTest::of(&ours, &baseline).unwrap().within_noise
            };
            (0..2000).filter(is_real).count() as f64 / 2000.0
        };
        let shares = [0.0, 0.08].map(&mut share_called_real);
        assert!((shares[0] - LEVEL).abs() < 0.01 && shares[1] > 0.98, "{shares:?}");
    }
}
