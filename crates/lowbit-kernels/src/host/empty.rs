//! Tensors for a kernel to fill.
//!
//! Flex's own `empty` writes zeros and then copies them to an aligned buffer, on one thread. A step
//! of a 125M model makes gigabytes of outputs, and every other core would wait for that.

use burn::tensor::{Bytes, DType, Shape};
use burn_flex::{FlexTensor, Layout};
use bytemuck::Pod;
use half::{bf16, f16};
use rayon::prelude::*;

use super::floats::unsupported;
use super::{FloatsMut, TASK};

/// A dense tensor of arbitrary values, all of which the caller overwrites.
pub fn empty(shape: Shape, dtype: DType) -> FlexTensor {
    let len = shape.num_elements();
    let bytes = match dtype {
        DType::F32 => Bytes::from_elems(arbitrary::<f32>(len)),
        DType::F16 => Bytes::from_elems(arbitrary::<f16>(len)),
        DType::BF16 => Bytes::from_elems(arbitrary::<bf16>(len)),
        DType::I32 => Bytes::from_elems(arbitrary::<i32>(len)),
        other => unsupported(other),
    };
    FlexTensor::new(bytes, Layout::contiguous(shape), dtype)
}

/// The same, in the shape of `tensor`.
pub fn empty_like(tensor: &FlexTensor, dtype: DType) -> FlexTensor {
    empty(tensor.layout().shape().clone(), dtype)
}

/// Zeros, written by all cores.
pub fn zeros(shape: Shape, dtype: DType) -> FlexTensor {
    let mut tensor = empty(shape, dtype);
    let bytes = FloatsMut::of(&mut tensor).into_bytes();
    bytes.par_chunks_mut(TASK * dtype.size()).for_each(|part| part.fill(0));
    tensor
}

fn arbitrary<E: Pod>(len: usize) -> Vec<E> {
    cfg_select! {
        all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)) => {
            let mut values = Vec::<E>::with_capacity(len);
            // SAFETY: the capacity is there. The assembly is handed the buffer and may write
            // anything to it, so the compiler must take what it holds afterwards as initialised,
            // and any bits are a valid `Pod`.
            unsafe {
                std::arch::asm!("/* {} */", in(reg) values.as_mut_ptr(), options(nostack));
                values.set_len(len);
            }
            values
        }
        _ => vec![E::zeroed(); len],
    }
}
