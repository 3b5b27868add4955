//! CUDA pads the rows of new tensors, which no other runtime does.

use burn::backend::ops::FloatTensorOps;
use burn::tensor::{DType, TensorData};

use crate::cube::*;
use crate::reduce::ReduceKernels;

/// The sums of the columns of 5 x 7 ones, by a kernel that takes the rows to be `pitch` apart.
fn assert_sums(pitch: impl Fn(usize) -> usize) {
    let device = cubecl::Device::Cuda(Default::default());
    let mut ones = CubeBackend::float_from_data(TensorData::new(vec![1f32; 35], [5, 7]), &device);
    let stored = ones.meta.strides()[0];
    assert!(stored > 7, "the rows are padded");
    ones.meta.strides_mut()[0] = pitch(stored);
    let sums = CubeBackend::sum_columns(ones, DType::F32);
    let sums = cubecl::future::block_on(CubeBackend::float_into_data(sums)).unwrap();
    assert_eq!(sums.iter::<f32>().collect::<Vec<_>>(), [5.0; 7]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_kernel_reads_padded_rows() {
    assert_sums(|stored| stored);
}

#[test]
#[ignore = "a planted fault, which scripts/test-cuda expects to be caught"]
fn a_planted_kernel_ignores_the_pitch() {
    assert_sums(|_| 7);
}
