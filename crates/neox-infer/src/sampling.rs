//! Choosing the next token.

use std::collections::HashSet;

use neox_config::Sampling;
use neox_model::RandomKey;

use crate::{Error, Result};

/// The repetition penalty of Keskar et al.'s CTRL, as transformers has it: the logit of each token in
/// `seen` is divided by `penalty`, or multiplied if it is negative.
pub(crate) fn penalize(logits: &mut [f32], seen: &HashSet<u32>, penalty: f64) {
    let penalty = penalty as f32;
    if penalty == 1.0 {
        return;
    }
    for &id in seen {
        // Only the model may be to blame for a logit that is not finite.
        if let Some(logit) = logits.get_mut(id as usize).filter(|logit| logit.is_finite()) {
            let changed = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
            *logit = changed.clamp(f32::MIN, f32::MAX);
        }
    }
}

/// The index of the logit that `sampling` chooses. The same `key` gives the same choice.
///
/// # Panics
/// If `logits` is empty.
pub fn draw(logits: &[f32], sampling: Sampling, key: RandomKey) -> Result<u32> {
    // Neither fold ends early, so that both vectorise.
    if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
        return Err(Error::NotFinite);
    }
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let likeliest = logits.iter().position(|&logit| logit == largest).expect("there are logits");
    if sampling == Sampling::default() {
        return Ok(likeliest as u32);
    }

    let candidates = candidates(logits, largest, sampling);
    let uniform = (key.bits(0) >> 11) as f64 / (1u64 << 53) as f64;
    let mut rest = uniform * total(&candidates);
    let drawn = candidates.iter().find(|candidate| {
        rest -= candidate.weight;
        rest < 0.0
    });
    // Rounding can leave a sliver past the last candidate.
    Ok(drawn.map_or(likeliest as u32, |candidate| candidate.id))
}

struct Candidate {
    id: u32,
    /// Its probability, as a share of the likeliest token's.
    weight: f64,
}

fn total(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| candidate.weight).sum()
}

fn candidates(logits: &[f32], largest: f32, sampling: Sampling) -> Vec<Candidate> {
    let Sampling { temperature, top_k, top_p } = sampling;
    let temperature = if temperature > 0.0 { temperature } else { 1.0 };
    let least = match top_k {
        k if (1..logits.len()).contains(&k) => {
            *logits.to_vec().select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1
        }
        _ => f32::MIN,
    };
    let weigh = |(id, &logit)| {
        let weight = ((f64::from(logit) - f64::from(largest)) / temperature).exp();
        Candidate { id, weight }
    };
    let mut candidates: Vec<_> =
        (0..).zip(logits).filter(|(_, logit)| **logit >= least).map(weigh).collect();
    if top_p > 0.0 && top_p < 1.0 {
        keep_nucleus(&mut candidates, top_p);
    }
    candidates
}

fn keep_nucleus(candidates: &mut Vec<Candidate>, top_p: f64) {
    let total = total(candidates);
    // Those under this weight cannot add up to what is to be cut, so they need not be sorted.
    let floor = (1.0 - top_p) * total / candidates.len() as f64;
    candidates.retain(|candidate| candidate.weight >= floor);
    candidates.sort_by(|a, b| b.weight.total_cmp(&a.weight));
    let mut before = 0.0;
    candidates.retain(|candidate| {
        let inside = before <= top_p * total;
        before += candidate.weight;
        inside
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRAWS: u64 = 4000;

    /// Checks how often each token is drawn: never, or within four standard errors.
    #[track_caller]
    fn assert_shares(probabilities: [f32; 4], sampling: Sampling, weights: [f64; 4]) {
        let mut counts = [0.0; 4];
        for index in 0..DRAWS {
            let key = RandomKey::new(7).child(index);
            counts[draw(&probabilities.map(f32::ln), sampling, key).unwrap() as usize] += 1.0;
        }
        for (count, weight) in counts.iter().zip(weights) {
            let share = weight / weights.iter().sum::<f64>();
            let error = (share * (1.0 - share) / DRAWS as f64).sqrt();
            assert!((count / DRAWS as f64 - share).abs() <= 4.0 * error, "{counts:?}");
        }
    }

    const SKEWED: [f32; 4] = [0.1, 0.4, 0.2, 0.3];

    fn sampling(temperature: f64, top_k: usize, top_p: f64) -> Sampling {
        Sampling { temperature, top_k, top_p }
    }

    #[test]
    fn with_no_setting_the_first_of_the_likeliest_is_taken() {
        assert_shares([0.1, 0.4, 0.4, 0.1], Sampling::default(), [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn temperature_divides_the_logits() {
        assert_shares(SKEWED, sampling(1.0, 0, 0.0), [1.0, 4.0, 2.0, 3.0]);
        assert_shares(SKEWED, sampling(0.5, 0, 0.0), [1.0, 16.0, 4.0, 9.0]);
        assert_shares(SKEWED, sampling(1e-300, 0, 0.0), [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn top_k_keeps_ties_and_samples_even_at_temperature_zero() {
        assert_shares(SKEWED, sampling(0.0, 2, 0.0), [0.0, 4.0, 0.0, 3.0]);
        assert_shares([0.2, 0.5, 0.2, 0.1], sampling(0.0, 2, 0.0), [2.0, 5.0, 2.0, 0.0]);
        assert_shares(SKEWED, sampling(0.0, 9, 0.0), [1.0, 4.0, 2.0, 3.0]);
    }

    #[test]
    fn top_p_keeps_the_token_that_crosses_it() {
        assert_shares(SKEWED, sampling(0.0, 0, 0.01), [0.0, 1.0, 0.0, 0.0]);
        assert_shares(SKEWED, sampling(0.0, 0, 0.45), [0.0, 4.0, 0.0, 3.0]);
        assert_shares(SKEWED, sampling(0.0, 0, 1.0), [1.0, 4.0, 2.0, 3.0]);
    }

    #[test]
    fn top_p_acts_on_what_temperature_and_top_k_leave() {
        assert_shares(SKEWED, sampling(1.0, 2, 0.5), [0.0, 1.0, 0.0, 0.0]);
        assert_shares(SKEWED, sampling(0.5, 0, 0.5), [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn a_penalty_lowers_the_seen_logits_of_either_sign_and_keeps_them_finite() {
        let penalized = |penalty| {
            let mut logits = [4.0, -4.0, 4.0, f32::INFINITY];
            penalize(&mut logits, &HashSet::from([0, 1, 3]), penalty);
            logits
        };
        assert_eq!(penalized(2.0), [2.0, -8.0, 4.0, f32::INFINITY]);
        assert_eq!(penalized(f32::MAX.into())[1], f32::MIN);
    }

    #[test]
    fn a_logit_that_is_not_finite_is_an_error() {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let drawn = draw(&[1.0, bad], Sampling::default(), RandomKey::new(0));
            assert!(matches!(drawn, Err(Error::NotFinite)), "{bad}");
        }
    }
}
