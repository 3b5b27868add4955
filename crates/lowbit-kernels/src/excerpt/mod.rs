//! Runs of elements from many tensors, brought to the host in one read.
//!
//! Burn's own `select` would need flat tensors, and flattening copies one that is transposed or has
//! padded rows.

#[cfg(feature = "cubecl")]
mod cube;
mod host;

use std::ops::{Deref, Range};
use std::sync::Arc;

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, DispatchTensor, backend_extension};
use burn::tensor::{DType, Device, Tensor};

use crate::autodiff::raw;

/// Which elements of a tensor to take, counted in row-major order.
///
/// The tensor is `planes` planes that start `pitch` apart, each with `blocks` blocks of `run`
/// elements. From each plane, `count` blocks are taken: `first`, and then every `stride`th, going
/// round.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Picks {
    pub planes: usize,
    pub pitch: usize,
    pub blocks: usize,
    pub run: usize,
    pub count: usize,
    pub first: usize,
    pub stride: usize,
}

impl Picks {
    fn len(&self) -> usize {
        self.planes * self.count * self.run
    }
}

/// Each writes what it picks into `buffer`, from `at` on. FP32 holds all of their types exactly.
#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait ExcerptKernels: Backend {
    #[fusion(dtype = buffer, shape = buffer)]
    fn pick_floats(
        buffer: FloatTensor<Self>,
        x: FloatTensor<Self>,
        picks: Picks,
        at: usize,
    ) -> FloatTensor<Self>;

    #[fusion(dtype = buffer, shape = buffer)]
    fn pick_bytes(
        buffer: FloatTensor<Self>,
        x: IntTensor<Self>,
        picks: Picks,
        at: usize,
    ) -> FloatTensor<Self>;
}

/// An excerpt that is still on its device.
#[derive(Debug)]
pub(crate) struct Excerpt {
    pub tensor: DispatchTensor,
    /// A float type, or U8.
    pub dtype: DType,
    pub device: Device,
    pub picks: Picks,
}

/// An excerpt on the host, in the buffer that it was read with.
#[derive(Clone, Debug, Default)]
pub(crate) struct Values {
    buffer: Arc<Vec<f32>>,
    range: Range<usize>,
}

impl Deref for Values {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.buffer[self.range.clone()]
    }
}

/// The values of each excerpt, for one read of each device.
pub(crate) fn read(excerpts: &[Excerpt]) -> Result<Vec<Values>, String> {
    let mut values = vec![Values::default(); excerpts.len()];
    let mut pending: Vec<_> = excerpts.iter().zip(&mut values).collect();
    while let Some(device) = pending.first().map(|(excerpt, _)| excerpt.device.clone()) {
        let here: Vec<_> =
            pending.extract_if(.., |(excerpt, _)| excerpt.device == device).collect();
        let total: usize = here.iter().map(|(excerpt, _)| excerpt.picks.len()).sum();
        let (mut buffer, mut at) = (raw(Tensor::<1>::zeros([total], (&device, DType::F32))), 0);
        for (Excerpt { tensor, dtype, picks, .. }, _) in &here {
            buffer = match dtype {
                DType::U8 => Dispatch::pick_bytes(buffer, tensor.clone(), *picks, at),
                _ => Dispatch::pick_floats(buffer, tensor.clone(), *picks, at),
            };
            at += picks.len();
        }
        let read = Tensor::<1>::from_dispatch(buffer).try_into_vec_as();
        let (buffer, mut at) = (Arc::new(read.map_err(|error| error.to_string())?), 0);
        for (excerpt, values) in here {
            *values = Values { buffer: buffer.clone(), range: at..at + excerpt.picks.len() };
            at = values.range.end;
        }
    }
    Ok(values)
}
