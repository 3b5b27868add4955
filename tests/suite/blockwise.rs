//! The 8-bit codec against a plain search for the nearest entry.

use burn::tensor::DType;
use burn_lowbit::{DynamicMap, Quantized, dequantize, quantize};
use lowbit_kernels::BLOCK_SIZE;

use crate::support::*;

on_every_backend!(
    codes_are_nearest_on_both_sides_of_every_midpoint,
    blocks_of_any_length_round_trip,
    zero_tiny_and_non_finite_blocks_are_safe,
);

const MAPS: [DynamicMap; 2] = [DynamicMap::Signed, DynamicMap::Unsigned];

/// Ties go to the entry nearer zero.
pub fn nearest(map: DynamicMap, x: f32) -> u8 {
    let distance = |code: &u8| {
        let entry = f64::from(map.values()[usize::from(*code)]);
        ((entry - f64::from(x)).abs(), entry.abs())
    };
    (0..=255).min_by(|a, b| distance(a).partial_cmp(&distance(b)).unwrap()).unwrap()
}

pub fn codes(quantized: &Quantized) -> Vec<u8> {
    quantized.codes.to_data().try_into_vec().unwrap()
}

fn codes_are_nearest_on_both_sides_of_every_midpoint(target: &Target) {
    for map in MAPS {
        let midpoints = map.values().windows(2).map(|pair| pair[0].midpoint(pair[1]));
        let mut probes: Vec<f32> =
            midpoints.flat_map(|x| [x.next_down(), x, x.next_up()]).collect();
        // Both ends of every look-up bucket, from far below the smallest entry.
        let edges =
            (0x3000..0x3f80u32).flat_map(|top| [top << 16, top << 16 | 0xffff]).map(f32::from_bits);
        probes.extend(edges.flat_map(|x| [x, -x]).chain([-1.0, 0.0]));
        // A 1 in every block makes the scale 1.
        let data: Vec<f32> =
            probes.chunks(BLOCK_SIZE - 1).flat_map(|block| [&[1.0], block].concat()).collect();
        let actual = codes(&quantize(tensor(&data, [data.len()], DType::F32, &target.device), map));
        for (&x, code) in data.iter().zip(actual) {
            assert_eq!(code, nearest(map, x), "{map:?} at {x:e}");
        }
    }
}

fn blocks_of_any_length_round_trip(target: &Target) {
    for &dtype in target.dtypes {
        for len in [1, 255, 257, 4097] {
            let data: Vec<f32> = noise(len, 2)
                .iter()
                .enumerate()
                .map(|(i, x)| x * (1 << (i / BLOCK_SIZE % 8)) as f32)
                .collect();
            let quantized =
                quantize(tensor(&data, [len], dtype, &target.device), DynamicMap::Signed);
            let largest = |block: &[f32]| block.iter().fold(0.0f32, |max, x| max.max(x.abs()));
            assert_eq!(
                values(&quantized.scales),
                data.chunks(BLOCK_SIZE).map(largest).collect::<Vec<_>>()
            );
            for (restored, block) in
                values(&dequantize(quantized)).chunks(BLOCK_SIZE).zip(data.chunks(BLOCK_SIZE))
            {
                // Half the widest gap of the signed map, 0.9 / 64.
                assert_close(restored, block, 0.007_04, "a block");
            }
        }
    }
}

fn zero_tiny_and_non_finite_blocks_are_safe(target: &Target) {
    for map in MAPS {
        let round_trip = |data: [f32; 2]| {
            values(&dequantize(quantize(tensor(&data, [2], DType::F32, &target.device), map)))
        };
        assert_eq!(round_trip([0.0, 0.0]), [0.0, 0.0]);
        assert_eq!(round_trip([0.0, 1e-42]), [0.0, 0.0]);
        assert_eq!(round_trip([0.0, 3.0]), [0.0, 3.0]);
        for fault in [f32::NAN, f32::INFINITY] {
            assert!(!round_trip([1.0, fault])[1].is_finite());
        }
    }
}
