//! Blockwise 8-bit storage: one code per element, and one scale per block.

#[cfg(feature = "cubecl")]
pub(crate) mod cube;
pub(crate) mod host;
mod map;

#[cfg(feature = "cubecl")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{DType, Int, Tensor};

use crate::autodiff::raw;
pub use map::DynamicMap;
pub(crate) use map::MAGNITUDE;

/// Elements that share a scale. The last block of a tensor may be shorter.
pub const BLOCK_SIZE: usize = 256;

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait BlockwiseKernels: Backend {
    #[fusion(meta = |x, _| {
        let len = x.shape.num_elements();
        let scales = TensorSpec::new([len.div_ceil(BLOCK_SIZE)].into(), DType::F32);
        (TensorSpec::new([len].into(), DType::U8), scales)
    })]
    fn encode_blocks(x: FloatTensor<Self>, map: DynamicMap)
    -> (IntTensor<Self>, FloatTensor<Self>);

    #[fusion(dtype = scales, shape = codes)]
    fn decode_blocks(
        codes: IntTensor<Self>,
        scales: FloatTensor<Self>,
        map: DynamicMap,
    ) -> FloatTensor<Self>;
}

/// A flattened tensor in bitsandbytes' blockwise format: element i is
/// `map.values()[codes[i]] * scales[i / BLOCK_SIZE]`.
#[derive(Clone, Debug)]
pub struct Quantized {
    /// One `U8` per element.
    pub codes: Tensor<1, Int>,
    /// The largest magnitude in each block, as `F32`.
    pub scales: Tensor<1>,
    /// What the codes stand for.
    pub map: DynamicMap,
}

/// Stores each element of `x`, in row-major order, as the map's value nearest to its share of the
/// block's largest magnitude.
///
/// The unsigned map stores a negative element as zero. A block that holds an infinity or NaN
/// gets a non-finite scale, so the fault is not hidden.
pub fn quantize<const D: usize>(x: Tensor<D>, map: DynamicMap) -> Quantized {
    let (codes, scales) = Dispatch::encode_blocks(raw(x), map);
    Quantized { codes: Tensor::from_dispatch(codes), scales: Tensor::from_dispatch(scales), map }
}

/// The FP32 values that `quantized` stands for, flat.
///
/// # Panics
/// If the codes and scales do not fit each other.
pub fn dequantize(quantized: Quantized) -> Tensor<1> {
    let Quantized { codes, scales, map } = quantized;
    // Kernels index the codes and scales by each other's length.
    assert_eq!(codes.dtype(), DType::U8, "codes are U8");
    assert_eq!(scales.dtype(), DType::F32, "scales are F32");
    assert_eq!(scales.dims(), [codes.dims()[0].div_ceil(BLOCK_SIZE)], "each block has one scale");
    Tensor::from_dispatch(Dispatch::decode_blocks(raw(codes), raw(scales), map))
}
