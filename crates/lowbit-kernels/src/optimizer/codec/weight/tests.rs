use half::{bf16, f16};

use super::*;
use crate::RandomKey;

type Widen = fn(u16) -> f32;

const TYPES: [(DType, Widen); 2] = [
    (DType::F16, |bits| f16::from_bits(bits).to_f32()),
    (DType::BF16, |bits| bf16::from_bits(bits).to_f32()),
];

fn narrow(x: f32, dtype: DType) -> f32 {
    if dtype == DType::F16 { f16::from_f32(x).to_f32() } else { bf16::from_f32(x).to_f32() }
}

#[test]
fn every_weight_and_correction_survives_a_round_trip_under_any_noise() {
    for (dtype, widen) in TYPES {
        let Resolution { dropped, smallest_normal } = Resolution::of(dtype);
        for weight in (0..=u16::MAX).map(widen).filter(|weight| weight.is_finite()) {
            for correction in -128..128 {
                let x = join(weight, correction, dropped);
                let is_stored = correction == 0
                    || (weight != 0.0
                        && x.abs() >= smallest_normal
                        && weight.abs() >= smallest_normal);
                for noise in [0, (1 << (dropped - 8)) - 1].into_iter().filter(|_| is_stored) {
                    assert_eq!(split(x, noise, dropped, smallest_normal), (weight, correction));
                }
            }
        }
    }
}

#[test]
fn a_split_is_unbiased_and_its_weight_is_a_nearest_one() {
    for (dtype, _) in TYPES {
        let Resolution { dropped, smallest_normal } = Resolution::of(dtype);
        for draw in (0..20_000).map(|i| RandomKey::new(1).bits(i) as u32) {
            // Either sign, from 2⁻²⁸ to 16, and often just below a power of two.
            let edge = if draw & 1 << 29 == 0 { 0x7f_e000 } else { 0 };
            let x = f32::from_bits(((draw & 0x8fff_ffff) + (99 << 23)) | edge);
            let mut sum = 0.0;
            for noise in 0..1 << (dropped - 8) {
                let (weight, correction) = split(x, noise, dropped, smallest_normal);
                let fine = join(weight, correction, dropped);
                assert!((-128..128).contains(&correction) && narrow(weight, dtype) == weight);
                assert_eq!((fine - weight).abs(), (fine - narrow(fine, dtype)).abs(), "{x}");
                sum += f64::from(fine);
            }
            let bias = sum / f64::from(1 << (dropped - 8)) - f64::from(x);
            let allowed = if x.abs() < smallest_normal { 2f64.powi(-30) } else { 0.0 };
            assert!(bias.abs() <= allowed, "{dtype:?} {x}: {bias}");
        }
    }
}

#[test]
fn stochastic_bf16_is_unbiased() {
    for x in [1.003f32, -0.999_999, 3.1e-20] {
        let rounded = (0..1 << 16).map(|noise| round(x, noise, 16));
        assert!(rounded.clone().all(|y| narrow(y, DType::BF16) == y));
        assert_eq!(rounded.map(f64::from).sum::<f64>() / 65536.0, f64::from(x));
    }
}

#[test]
fn a_master_counts_just_while_it_is_next_to_its_weight() {
    for (dtype, widen) in TYPES {
        let Resolution { dropped, smallest_normal } = Resolution::of(dtype);
        // BF16's subnormals are FP32's too, which a GPU flushes to zero.
        let first = if dtype == DType::F16 { 0 } else { 0x80 };
        for bits in (first..0x7f00).filter(|&bits| widen(bits + 3).is_finite()) {
            let [weight, next, far] = [bits, bits + 1, bits + 3].map(widen);
            let current = |weight, master| current(weight, master, dropped, smallest_normal);
            let tie = weight.midpoint(next);
            assert_eq!([current(weight, tie), current(-next, -tie)], [tie, -tie], "{dtype:?}");
            assert_eq!(current(weight, far), weight);
        }
    }
}
