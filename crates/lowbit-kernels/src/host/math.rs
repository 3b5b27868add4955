//! Arithmetic in a form that the compiler vectorises.
//!
//! Sums run in a fixed number of lanes and nothing here uses FMA, so results do not depend on
//! the vector width.

const LANES: usize = 32;

/// Applies `f` to each lane of an array, in a loop that the compiler vectorises.
#[inline(always)]
pub fn lanes<T: Copy + Default, const N: usize>(mut f: impl FnMut(usize) -> T) -> [T; N] {
    let mut group = [T::default(); N];
    for (lane, value) in group.iter_mut().enumerate() {
        *value = f(lane);
    }
    group
}

#[inline(always)]
fn fold(values: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, tail) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in chunks {
        for (lane, &value) in lanes.iter_mut().zip(chunk) {
            *lane = combine(*lane, value);
        }
    }
    tail.iter().fold(fold_lanes(lanes, &combine), |total, &value| combine(total, value))
}

/// Folds by halves, which takes five dependent steps in place of 32.
#[inline(always)]
fn fold_lanes(lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    // Or LLVM gives the caller's whole loop the width of the last steps here: two lanes.
    let mut lanes = std::hint::black_box(lanes);
    for half in [16, 8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = combine(lanes[i], lanes[i + half]);
        }
    }
    lanes[0]
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    fold(values, 0.0, |a, b| a + b)
}

/// The largest value that is not NaN.
#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    fold(values, f32::NEG_INFINITY, |a, b| if b > a { b } else { a })
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        for i in 0..LANES {
            lanes[i] += a[i] * b[i];
        }
    }
    fold_lanes(lanes, |a, b| a + b) + a_tail.iter().zip(b_tail).map(|(a, b)| a * b).sum::<f32>()
}

/// e^x for x ≤ 0, within 3 ulp. NaN stays NaN. Below -64 it gives 0, which keeps later products
/// clear of subnormals, where some CPUs crawl.
#[inline(always)]
pub fn exp_nonpositive(x: f32) -> f32 {
    // Adding this rounds to an integer, and leaves that integer in the low mantissa bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts, the first short enough that its multiples are exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;

    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let octave = shifted - ROUNDER;
    let r = (x - octave * LN_2_HIGH) - octave * LN_2_LOW;
    let r2 = r * r;
    let high = (1.0 / 24.0 + r * (1.0 / 120.0)) + r2 * (1.0 / 720.0 + r * (1.0 / 5040.0));
    let series = 1.0 + (r + r2 * ((0.5 + r * (1.0 / 6.0)) + r2 * high));
    let power = f32::from_bits((shifted.to_bits() << 23).wrapping_add(1f32.to_bits()));
    if x < -64.0 { 0.0 } else { series * power }
}

/// Sets `powers` to e^(scale · (value - max)), and returns the max and their sum.
#[inline(always)]
pub fn exponentiate(values: &[f32], scale: f32, powers: &mut [f32]) -> (f32, f32) {
    let max = max(values);
    for (power, value) in powers.iter_mut().zip(values) {
        *power = exp_nonpositive((value - max) * scale);
    }
    (max, sum(powers))
}

#[inline(always)]
pub fn multiply(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

#[inline(always)]
pub fn add(totals: &mut [f32], values: &[f32]) {
    for (total, value) in totals.iter_mut().zip(values) {
        *total += value;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_within_three_ulp() {
        for step in 0..=640_000 {
            let x = step as f32 * -1e-4;
            let exact = f64::from(x).exp() as f32;
            assert!(exp_nonpositive(x).to_bits().abs_diff(exact.to_bits()) <= 3, "at {x}");
        }
    }

    #[test]
    fn exp_keeps_nan_and_flushes_the_far_tail() {
        assert!(exp_nonpositive(f32::NAN).is_nan());
        assert_eq!(exp_nonpositive(-1e30), 0.0);
        assert_eq!(exp_nonpositive(f32::NEG_INFINITY), 0.0);
    }
}
