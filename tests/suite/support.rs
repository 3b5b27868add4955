//! Backends, seeded inputs and comparisons.

use std::collections::HashMap;

use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_lowbit::Precision;
use lowbit_kernels::RandomKey;

/// A device under test. One that is built in and then missing fails its tests.
pub struct Target {
    pub device: Device,
    /// The float types that it must handle.
    pub dtypes: &'static [DType],
}

impl Target {
    /// An NVIDIA card, with cuBLAS: without it, the products that ship would go untested.
    #[cfg(feature = "cuda")]
    pub fn cuda() -> Self {
        let card = &lowbit_kernels::cuda::driver().unwrap().cards[0];
        lowbit_kernels::cuda::cublas_file().unwrap();
        let dtypes = if card.capability < 80 { &ALL_TYPES[..2] } else { ALL_TYPES };
        Self { device: Device::cuda(0), dtypes }
    }

    /// Whether it must take the kernels for NVIDIA's tensor cores.
    pub fn is_cuda(&self) -> bool {
        #[cfg(feature = "cuda")]
        return self.device == Device::cuda(0);
        #[cfg(not(feature = "cuda"))]
        false
    }
}

pub const ALL_TYPES: &[DType] = &[DType::F32, DType::F16, DType::BF16];

/// Turns each function of a [`Target`] into one test per backend.
macro_rules! on_every_backend {
    ($($test:ident),+ $(,)?) => {
        on_backends!(flex, cube_cpu, vulkan, cuda, rocm, metal: $($test),+);
    };
}

/// The same for the backends that are named.
macro_rules! on_backends {
    ($($backend:ident),+: $($test:ident),+) => {
        on_backends!(@each [$($backend)+] $($test)+);
    };
    (@each $backends:tt $($test:ident)+) => {$(on_backends!(@module $backends $test);)+};
    (@module [$($backend:ident)+] $test:ident) => {
        mod $test {
            use burn::tensor::Device;

            use crate::support::{ALL_TYPES, Target};

            $(on_backends!(@$backend $test);)+
        }
    };
    (@flex $test:ident) => {
        #[test]
        fn flex() {
            super::$test(&Target { device: Device::flex(), dtypes: ALL_TYPES });
        }
    };
    (@cube_cpu $test:ident) => {
        /// Its JIT cannot round to BF16 without a helper that only newer C runtimes have.
        #[cfg(feature = "cube-cpu")]
        #[test]
        fn cube_cpu() {
            super::$test(&Target { device: Device::cpu(), dtypes: &ALL_TYPES[..2] });
        }
    };
    (@vulkan $test:ident) => {
        /// Few Vulkan drivers have BF16.
        #[cfg(feature = "vulkan")]
        #[test]
        fn vulkan() {
            let device = Device::vulkan(Default::default());
            super::$test(&Target { device, dtypes: &ALL_TYPES[..2] });
        }
    };
    (@cuda $test:ident) => {
        #[cfg(feature = "cuda")]
        #[test]
        #[ignore = "needs an NVIDIA GPU"]
        fn cuda() {
            let target = Target::cuda();
            super::$test(&target);
            // The driver crashes if the process ends while the device's thread is in it.
            target.device.sync().unwrap();
        }
    };
    (@rocm $test:ident) => {
        #[cfg(feature = "rocm")]
        #[test]
        #[ignore = "needs an AMD GPU"]
        fn rocm() {
            super::$test(&Target { device: Device::rocm(0), dtypes: ALL_TYPES });
        }
    };
    (@metal $test:ident) => {
        #[cfg(all(feature = "metal", target_os = "macos"))]
        #[test]
        #[ignore = "needs Apple's GPU"]
        fn metal() {
            let device = Device::metal(Default::default());
            super::$test(&Target { device, dtypes: &ALL_TYPES[..2] });
        }
    };
}

pub fn precision(dtype: DType) -> Precision {
    [Precision::Fp32, Precision::Fp16, Precision::Bf16]
        .into_iter()
        .find(|p| p.dtype() == dtype)
        .unwrap()
}

/// Uniform in [-1, 1), on a grid that FP16 and BF16 both hold exactly.
pub fn noise(len: usize, seed: u64) -> Vec<f32> {
    let key = RandomKey::new(seed);
    (0..len as u64).map(|i| (key.bits(i) % 256) as f32 / 128.0 - 1.0).collect()
}

pub fn tensor<const D: usize>(
    values: &[f32],
    shape: [usize; D],
    dtype: DType,
    device: &Device,
) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values.to_vec(), shape), (device, dtype))
}

pub fn random<const D: usize>(
    shape: [usize; D],
    seed: u64,
    dtype: DType,
    device: &Device,
) -> Tensor<D> {
    tensor(&noise(shape.iter().product(), seed), shape, dtype, device)
}

/// Each token's position, in examples of these `lengths` back to back.
pub fn positions(lengths: &[u32]) -> Vec<u32> {
    lengths.iter().flat_map(|&length| 0..length).collect()
}

pub fn values<const D: usize>(tensor: &Tensor<D>) -> Vec<f32> {
    tensor.clone().try_into_vec_as().unwrap()
}

/// The bound for a result that has been rounded to `dtype` a few times.
pub fn tolerance(dtype: DType) -> f32 {
    match dtype {
        DType::F16 => 1.5e-3,
        DType::BF16 => 1.2e-2,
        _ => 5e-6,
    }
}

/// The largest difference, as a share of the largest expected magnitude. NaN if any value is.
pub fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let largest = |values: &mut dyn Iterator<Item = f32>| {
        values.map(f32::abs).max_by(f32::total_cmp).unwrap()
    };
    let difference = largest(&mut actual.iter().zip(expected).map(|(a, b)| a - b));
    if difference == 0.0 { 0.0 } else { difference / largest(&mut expected.iter().copied()) }
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], bound: f32, what: &str) {
    assert_within(relative_error(actual, expected), bound, what);
}

#[track_caller]
pub fn assert_within(error: f32, bound: f32, what: &str) {
    assert!(error <= bound, "{what}: relative error {error:e} is over {bound:e}");
}

/// `fixtures/`, or `NEOX8_FIXTURES` away from the checkout.
pub fn fixtures() -> String {
    std::env::var("NEOX8_FIXTURES")
        .unwrap_or_else(|_| concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures").to_owned())
}

/// The tensors of a file there.
pub fn fixture(name: &str) -> HashMap<String, TensorData> {
    let path = format!("{}/{name}.safetensors", fixtures());
    let bytes = std::fs::read(&path).expect(&path);
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let data = |view: safetensors::tensor::TensorView| {
        let dtype = match view.dtype() {
            safetensors::Dtype::U8 => DType::U8,
            safetensors::Dtype::I32 => DType::I32,
            _ => DType::F32,
        };
        TensorData::from_bytes_vec(view.data().to_vec(), view.shape().to_vec(), dtype)
    };
    file.iter().map(|(name, view)| (name.to_owned(), data(view))).collect()
}

pub fn floats(data: &TensorData) -> Vec<f32> {
    data.iter().collect()
}

#[test]
fn a_nan_fails_a_comparison() {
    assert!(relative_error(&[1.0, f32::NAN, 1.0], &[1.0; 3]).is_nan());
    assert!(relative_error(&[1.0; 2], &[-f32::NAN, 1.0]).is_nan());
}
