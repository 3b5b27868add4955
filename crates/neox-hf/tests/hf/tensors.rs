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
