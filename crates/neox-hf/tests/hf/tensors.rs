//! Types and files of tensors.

use std::fs;

use neox_hf::{Dtype, Tensor};
use safetensors::SafeTensors;
use serde_json::json;

use crate::support::Folder;

#[test]
fn a_cast_rounds_to_nearest_and_covers_a_long_tensor() {
    let values: Vec<_> = [1.0 + 3.0 / 512.0, -70_000.0, 1e-8].repeat(20_001);
    let wide = Tensor::from_values(&values, &[values.len()], Dtype::F32);
    let half = [1.0 + 3.0 / 512.0, f32::NEG_INFINITY, 0.0];
    assert_eq!(wide.clone().cast(Dtype::F16).values(), half.repeat(20_001));
    assert_eq!(wide.cast(Dtype::BF16).values()[..2], [1.0 + 1.0 / 128.0, -70_144.0]);
}

#[test]
fn the_formats_own_reader_finds_each_tensor_aligned() {
    let folder = Folder::with_config(json!({}));
    let tensors = [Dtype::U8, Dtype::BF16, Dtype::F32]
        .map(|dtype| (dtype.to_string(), Tensor::from_values(&[1.0, 2.0, 3.0], &[3], dtype)));
    folder.write_tensors("mixed", &tensors);
    let bytes = fs::read(folder.0.path().join("mixed")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    for (name, tensor) in tensors {
        let data = file.tensor(&name).unwrap().data();
        assert_eq!(data, tensor.bytes);
        assert_eq!((data.as_ptr().addr() - bytes.as_ptr().addr()) % tensor.dtype.size(), 0);
    }
}

#[test]
fn an_unbiased_cast_keeps_the_mean_of_a_change_far_under_one_step() {
    const COUNT: usize = 40_000;
    let key = neox_model::RandomKey::new(1);
    let cast = |value: f32, dtype| {
        let exact = Tensor::from_values(&[value; COUNT], &[COUNT], Dtype::F32);
        exact
            .cast_unbiased(dtype, |place| (key.bits(place) >> 40) as f32 / (1 << 24) as f32)
            .values()
    };
    for (dtype, step) in [(Dtype::BF16, 2f32.powi(-7)), (Dtype::F16, 2f32.powi(-10))] {
        for (start, steps) in [(1.5, 0.1), (1.5, -0.1), (-1.5, 0.2), (-1.5, 0.0)] {
            let moved = cast(start + steps * step, dtype).into_iter().map(|it| (it - start) / step);
            assert!(moved.clone().all(|it| it == 0.0 || it == f32::signum(steps)));
            assert!(
                (moved.sum::<f32>() / COUNT as f32 - steps).abs() < 0.006,
                "{dtype} {start} {steps}"
            );
        }
        assert!(cast(f32::NAN, dtype)[0].is_nan() && cast(f32::INFINITY, dtype)[0].is_infinite());
    }
}
