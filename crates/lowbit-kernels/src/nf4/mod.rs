//! Dettmers et al.'s 4-bit NormalFloat, from "QLoRA", with the codes of bitsandbytes.

#[cfg(feature = "cubecl")]
mod cube;
mod host;
mod matrix;

#[cfg(feature = "cubecl")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, backend_extension};
use burn::tensor::DType;

pub use matrix::Nf4Matrix;

/// What each NF4 code stands for, as a share of its block's largest magnitude: quantiles of the normal
/// distribution, with an exact zero.
pub const NF4_LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// Elements that share a scale.
const BLOCK: usize = 64;
/// The codes in an `I32`.
const PER_WORD: usize = 8;
/// Codes are padded with those of zero to whole blocks of this many words.
const WORDS: usize = BLOCK / PER_WORD;

/// A value's code is how many of these lie below it.
fn midpoints() -> [f32; 15] {
    std::array::from_fn(|code| (NF4_LEVELS[code] + NF4_LEVELS[code + 1]) / 2.0)
}

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait Nf4Kernels: Backend {
    /// The words, and each block's largest magnitude. NaN is larger than all.
    #[fusion(meta = |x| {
        let blocks = x.shape.num_elements().div_ceil(BLOCK);
        let peaks = TensorSpec::new([blocks].into(), DType::F32);
        (TensorSpec::new([blocks * WORDS].into(), DType::I32), peaks)
    })]
    fn encode_nf4(x: FloatTensor<Self>) -> (IntTensor<Self>, FloatTensor<Self>);

    /// The `rows` of a matrix that has so many `columns`.
    #[fusion(meta = |_, _, _, _, rows, columns, dtype| {
        TensorSpec::new([rows.shape[0], *columns].into(), *dtype)
    })]
    fn decode_nf4(
        words: IntTensor<Self>,
        scale_codes: IntTensor<Self>,
        scale_peaks: FloatTensor<Self>,
        offset: FloatTensor<Self>,
        rows: IntTensor<Self>,
        columns: usize,
        dtype: DType,
    ) -> FloatTensor<Self>;
}
