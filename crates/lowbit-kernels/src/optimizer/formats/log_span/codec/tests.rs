use super::*;
use crate::RandomKey;
use crate::optimizer::codec::stochastic::{offset, phase, threshold};

/// Every offset that there is.
fn offsets() -> impl Iterator<Item = f32> + Clone {
    (0..4096).map(|level| offset(level << 20))
}

fn extremes() -> [f32; 2] {
    [offset(0), offset(u32::MAX)]
}

/// Positive floats from about 10⁻¹⁹ to 10¹⁹.
fn sizes(count: u64, seed: u64) -> impl Iterator<Item = f32> {
    (0..count).map(move |i| f32::from_bits((RandomKey::new(seed).bits(i) as u32 >> 2) + (63 << 23)))
}

/// Spans of every width, from none to 128 octaves.
fn spans(count: u64) -> impl Iterator<Item = (f32, f32)> {
    sizes(count, 1).zip(0..).map(|(end, i)| {
        let width = RandomKey::new(2).bits(i) as u32 >> 2 >> (i % 31);
        (f32::from_bits(end.to_bits().saturating_sub(width).max(50 << 23)), end)
    })
}

#[test]
fn the_ends_of_any_span_get_codes_in_range_and_only_zero_gets_zero() {
    for bits in [8, 4] {
        for (smallest, end) in spans(200_000) {
            let start = span_start(smallness(smallest).max(smallness(0.0)), magnitude(end), 1e-8);
            assert_eq!(start, smallest.max(end.min(1e-8 / 256.0)));
            let per_stride = 1.0 / stride(start, end, bits) as f32;
            for offset in extremes() {
                let code = |root| encode_root(root, start, per_stride, offset);
                assert_eq!([code(0.0), code(smallest), code(start)], [0, 1, 1]);
                assert!((1..1 << bits).contains(&code(end)), "{start} to {end}");
            }
        }
    }
}

#[test]
fn every_root_code_survives_a_round_trip() {
    for bits in [8, 4] {
        for (smallest, end) in spans(2000) {
            let start = span_start(smallness(smallest), magnitude(end), 1e-30);
            let stride = stride(start, end, bits);
            for code in 0..1 << bits {
                let root = decode_root(code, start, stride);
                let codes =
                    extremes().map(|offset| encode_root(root, start, 1.0 / stride as f32, offset));
                assert_eq!(codes, [code as i32; 2], "{start} to {end}");
            }
        }
    }
}

#[test]
fn a_root_is_rounded_without_bias_in_its_bit_pattern() {
    let (start, end) = (3e-6f32, 0.7f32);
    let stride = stride(start, end, 8);
    for bits in (start.to_bits()..end.to_bits()).step_by(999_983) {
        let code = |offset| encode_root(f32::from_bits(bits), start, 1.0 / stride as f32, offset);
        let decoded = offsets().map(|offset| decode_root(code(offset) as u32, start, stride));
        let mean = decoded.map(|root| f64::from(root.to_bits())).sum::<f64>() / 4096.0;
        assert!((mean - f64::from(bits)).abs() <= f64::from(stride) / 4096.0);
    }
}

/// The unit of a block, its decoder and its encoder.
type Signed = (fn(u32, u32) -> f32, fn(i32, f32, u32) -> f32, fn(f32, f32, f32, u32) -> i32);

const SIGNED: [Signed; 2] = [
    (
        ratio_unit,
        |code, unit, _| decode_ratio(code, unit),
        |x, per, offset, _| encode_ratio(x, per, offset),
    ),
    (companded_unit, decode_companded, encode_companded),
];

#[test]
fn every_signed_code_survives_a_round_trip_and_the_largest_value_gets_the_last() {
    for ((unit, decode, encode), bits) in
        SIGNED.into_iter().flat_map(|codec| [(codec, 8), (codec, 4)])
    {
        let top = top_code(bits) as i32;
        for largest in sizes(2000, 3) {
            let unit = unit(magnitude(-largest), bits);
            let codes = |x| extremes().map(|offset| encode(x, per_unit(unit), offset, bits));
            assert_eq!([codes(largest), codes(-largest)], [[top; 2], [-top; 2]]);
            (-top..=top).for_each(|code| assert_eq!(codes(decode(code, unit, bits)), [code; 2]));
        }
    }
}

#[test]
fn a_signed_value_is_rounded_without_bias() {
    for ((unit, decode, encode), bits) in
        SIGNED.into_iter().flat_map(|codec| [(codec, 8), (codec, 4)])
    {
        let unit = unit(magnitude(1.0), bits);
        let top = top_code(bits) as i32;
        let widest_step = f64::from(decode(top, unit, bits) - decode(top - 1, unit, bits));
        for x in (-200..=200).map(|i| (i as f32 / 200.0).powi(3)) {
            let decoded =
                offsets().map(|offset| decode(encode(x, per_unit(unit), offset, bits), unit, bits));
            let mean = decoded.map(f64::from).sum::<f64>() / 4096.0;
            assert!((mean - f64::from(x)).abs() <= widest_step / 4096.0, "{bits} bits: {x}");
        }
    }
}

#[test]
fn a_negligible_block_is_stored_as_zeros() {
    for (unit, _, encode) in SIGNED {
        for x in [0.0, 1e-44, 1e-31] {
            let per_unit = per_unit(unit(magnitude(x), 8));
            assert_eq!(extremes().map(|offset| encode(x, per_unit, offset, 8)), [0; 2]);
        }
    }
    assert_eq!(span_start(smallness(0.0), magnitude(0.0), 1e-8), 0.0);
}

/// Independent draws would stray by about 16.
#[test]
fn an_elements_dither_cancels_over_any_run_of_updates() {
    for (key, element) in [(1, 0), (2, 991), (3, 1 << 40)] {
        let noise = |count| offset(threshold(phase(RandomKey::new(key), count), element));
        let sums = (1..3000).scan(0.0, |sum, count| {
            *sum += noise(count);
            Some(sum.abs())
        });
        assert!(sums.fold(0.0, f32::max) < 3.0);
    }
}
