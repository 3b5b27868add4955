//! Parity with bitsandbytes, from `fixtures/make_bitsandbytes.py` and `fixtures/make_nf4.py`.

use burn::tensor::DType;
use burn_lowbit::{
    AdamWConfig, DynamicMap, LowbitConfig, NF4_LEVELS, Nf4Matrix, StateFormat, quantize,
};

use crate::blockwise::codes;
use crate::rules::trajectory;
use crate::support::*;

on_every_backend!(quantize_gives_its_codes, nf4_gives_its_codes, adam_follows_its_steps);

#[test]
fn both_maps_are_equal_bit_for_bit() {
    let fixture = fixture("bitsandbytes");
    for (name, map) in [("signed_map", DynamicMap::Signed), ("unsigned_map", DynamicMap::Unsigned)]
    {
        let expected: Vec<u32> = floats(&fixture[name]).into_iter().map(f32::to_bits).collect();
        assert_eq!(map.values().map(f32::to_bits)[..], expected);
    }
}

fn quantize_gives_its_codes(target: &Target) {
    let fixture = fixture("bitsandbytes");
    let start = floats(&fixture["start"]);
    let quantized =
        quantize(tensor(&start, [start.len()], DType::F32, &target.device), DynamicMap::Signed);
    let scales = values(&quantized.scales);
    assert_eq!(scales, floats(&fixture["start_scales"]));
    for (i, (ours, theirs)) in
        codes(&quantized).into_iter().zip(fixture["start_codes"].iter::<u8>()).enumerate()
    {
        // Its CPU code first moves a value by up to 1 / 65535, so its pick may be that much worse
        // on each side.
        let miss = |code: u8| {
            (DynamicMap::Signed.values()[usize::from(code)] - start[i] / scales[i / 256]).abs()
        };
        assert!((0.0..=2.0 / 65535.0).contains(&(miss(theirs) - miss(ours))), "element {i}");
    }
}

fn nf4_gives_its_codes(target: &Target) {
    let fixture = fixture("nf4");
    assert_eq!(NF4_LEVELS[..], floats(&fixture["levels"]));
    for (name, shape) in [("ragged", [129, 131]), ("ties", [2, 64])] {
        let theirs = |part: &str| &fixture[&format!("{name}_{part}")];
        let x = floats(&fixture[name]);
        let matrix = Nf4Matrix::quantize(tensor(&x, shape, DType::F32, &target.device));
        assert!(matrix.packed() == theirs("packed").as_bytes(), "the codes of {name}");
        // The offset is a mean, whose last bits follow the order of its sum.
        let (offset, peaks) = (floats(theirs("offset")), floats(theirs("scale_peaks")));
        assert_close(&values(&matrix.offset()), &offset, 1e-6, name);
        assert_close(&values(&matrix.scales().scales), &peaks, 1e-6, name);
        let pairs = codes(&matrix.scales()).into_iter().zip(theirs("scale_codes").iter::<u8>());
        for (block, (ours, theirs)) in pairs.enumerate() {
            let peak = x.iter().skip(64 * block).take(64).fold(0.0, |peak, x| x.abs().max(peak));
            let share = (peak - offset[0]) / peaks[block / 256];
            // As in `quantize_gives_its_codes`.
            let miss = |code: u8| (DynamicMap::Signed.values()[usize::from(code)] - share).abs();
            assert!((0.0..=2.0 / 65535.0).contains(&(miss(theirs) - miss(ours))), "block {block}");
        }
    }
}

fn adam_follows_its_steps(target: &Target) {
    let fixture = fixture("bitsandbytes");
    let start = floats(&fixture["start"]);
    let grads: Vec<f32> =
        floats(&fixture["gradients"]).iter().map(|byte| (byte - 128.0) / 64.0).collect();
    let distance =
        |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();

    for (name, format) in [("8bit", StateFormat::Dynamic8), ("32bit", StateFormat::Float32)] {
        let config =
            LowbitConfig::new(AdamWConfig::new().with_weight_decay(0.1)).with_state(format);
        let steps = trajectory(&config, &start, &grads, &target.device);
        assert_close(&steps[0], &floats(&fixture[&format!("{name}_step1")]), 1e-6, name);
        let (ours, theirs) = (&steps[9], floats(&fixture[&format!("{name}_step10")]));
        if format == StateFormat::Float32 {
            assert_close(ours, &theirs, 1e-6, name);
            continue;
        }
        // The grid of its CPU code flips a few codes. We must be far nearer to its 8-bit steps
        // than those are to its 32-bit ones.
        let (gap, moved) = (distance(ours, &theirs), distance(&theirs, &start));
        let quantization = distance(&theirs, &floats(&fixture["32bit_step10"]));
        println!(
            "gap {:e}, quantisation {:e}, of the distance moved",
            gap / moved,
            quantization / moved
        );
        assert!(gap <= 2e-3 * moved && gap <= quantization / 5.0);
    }
}
