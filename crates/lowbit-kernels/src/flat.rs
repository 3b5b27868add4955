//! A tensor of any type as a run of elements: to keep, to cut, and to move with all its bits.

use std::ops::Range;

use burn::backend::{DispatchTensor, Flex, TensorMetadata};
use burn::tensor::{DType, Device, Int, Shape, Tensor, TensorData};
use burn_flex::{FlexTensor, Layout};

use crate::autodiff::{dispatched, primitive, raw};
use crate::host;

/// A tensor of rank 1 outside autodiff, such as one of an optimizer's state.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Flat {
    /// Floats.
    Values(Tensor<1>),
    /// Bytes, or words that hold several.
    Codes(Tensor<1, Int>),
}

/// The same expression for either kind.
macro_rules! either {
    ($flat:expr, |$tensor:ident| $body:expr) => {
        match $flat {
            Flat::Values($tensor) => $body,
            Flat::Codes($tensor) => $body,
        }
    };
}

impl<const D: usize> From<Tensor<D>> for Flat {
    fn from(tensor: Tensor<D>) -> Self {
        let len = tensor.shape().num_elements();
        Self::Values(tensor.inner().reshape([len]))
    }
}

impl<const D: usize> From<Tensor<D, Int>> for Flat {
    fn from(tensor: Tensor<D, Int>) -> Self {
        let len = tensor.shape().num_elements();
        Self::Codes(tensor.inner().reshape([len]))
    }
}

impl Flat {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        either!(self, |tensor| tensor.dtype())
    }

    /// How many elements it has.
    pub fn num_elements(&self) -> usize {
        either!(self, |tensor| tensor.dims()[0])
    }

    /// Where it is.
    pub fn device(&self) -> Device {
        either!(self, |tensor| tensor.device())
    }

    /// A copy on the host.
    pub fn to_data(&self) -> TensorData {
        either!(self, |tensor| tensor.to_data())
    }

    /// The same, for which the host may give up its buffer.
    pub fn into_data(self) -> TensorData {
        either!(self, |tensor| tensor.into_data())
    }

    /// `data` on `device`, in the type that it has.
    pub fn from_data(data: TensorData, device: &Device) -> Self {
        // Without a type, Burn would convert to the device's default.
        let options = (&device.clone().inner(), data.dtype());
        match data.dtype().is_float() {
            true => Self::Values(Tensor::from_data(data, options)),
            false => Self::Codes(Tensor::from_data(data, options)),
        }
    }

    /// `len` zeros.
    pub fn zeros(len: usize, dtype: DType, device: &Device) -> Self {
        let options = (&device.clone().inner(), dtype);
        match dtype.is_float() {
            true => Self::Values(Tensor::zeros([len], options)),
            false => Self::Codes(Tensor::zeros([len], options)),
        }
    }

    /// `len` elements on the host, all of whose bytes `fill` must write.
    pub fn filled(len: usize, dtype: DType, fill: impl FnOnce(&mut [u8])) -> Self {
        let bytes = len * dtype.size();
        let mut words = host::empty([bytes.div_ceil(size_of::<i32>())].into(), DType::I32);
        fill(&mut bytemuck::cast_slice_mut(host::slice_mut::<i32>(&mut words))[..bytes]);
        Self::from_raw(viewed(&words, len, dtype))
    }

    /// Shows `read` its bytes. On the host, those are no copy.
    pub fn read<T>(self, read: impl FnOnce(&[u8]) -> T) -> T {
        let len = self.num_elements() * self.dtype().size();
        let tensor = self.moved_to(&Device::flex()).on_host();
        read(&tensor.bytes()[..len])
    }

    /// The same elements on `device`. They go through the host, where Burn's own move would change their type.
    #[must_use]
    pub fn moved_to(self, device: &Device) -> Self {
        let (device, len, dtype) = (device.clone().inner(), self.num_elements(), self.dtype());
        if self.device() == device {
            return self;
        }
        // What a GPU hands over is only read when it is looked at, and keeps the GPU's memory even then.
        let data = self.into_data();
        match device == Device::flex() {
            true => Self::filled(len, dtype, |bytes| bytes.copy_from_slice(data.as_bytes())),
            false => Self::from_data(data, &device),
        }
    }

    /// A `run` of its elements, which keeps the others in memory.
    #[must_use]
    pub fn view(self, run: Range<usize>) -> Self {
        if run.len() == self.num_elements() {
            return self;
        }
        either!(self, |tensor| tensor.narrow(0, run.start, run.len()).into())
    }

    /// A copy of that run, with zeros after it up to `len` elements.
    #[must_use]
    pub fn cut(self, run: Range<usize>, len: usize) -> Self {
        let (options, count) = ((&self.device(), self.dtype()), run.len());
        either!(self, |tensor| {
            let room = if count < len {
                Tensor::zeros([len], options)
            } else {
                Tensor::empty([len], options)
            };
            match count {
                0 => room.into(),
                _ => room.slice_assign(0..count, tensor.narrow(0, run.start, count)).into(),
            }
        })
    }

    /// Its floats in this shape.
    ///
    /// # Panics
    /// If it has codes, or another number of elements.
    pub fn into_values<const D: usize>(self, shape: impl Into<Shape>) -> Tensor<D> {
        let Self::Values(tensor) = self else { panic!("codes are no floats") };
        tensor.reshape(shape.into().dims::<D>())
    }

    /// The same for its codes.
    ///
    /// # Panics
    /// If it has floats, or another number of elements.
    pub fn into_codes<const D: usize>(self, shape: impl Into<Shape>) -> Tensor<D, Int> {
        let Self::Codes(tensor) = self else { panic!("floats are no codes") };
        tensor.reshape(shape.into().dims::<D>())
    }

    /// Its bytes as elements of `dtype`, with no copy. So codes can be gathered as if they were floats.
    ///
    /// # Panics
    /// If they make no whole number of those.
    #[must_use]
    pub fn reinterpreted(self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            return self;
        }
        let bytes = self.num_elements() * self.dtype().size();
        assert!(bytes.is_multiple_of(dtype.size()), "{bytes} bytes are no run of {dtype:?}");
        let len = bytes / dtype.size();
        #[cfg(feature = "cubecl")]
        if crate::cube::client_of(&self.device()).is_some() {
            use crate::cube::{CubeTensor, dense};
            use crate::fusion::{Fused, register};

            let (inputs, outputs) = (vec![self.into_raw()], vec![([len].into(), dtype)]);
            let mut views = register("reinterpret", inputs, outputs, move |mut tensors| {
                let CubeTensor { client, device, handle, .. } = dense(tensors.remove(0));
                vec![CubeTensor::new_contiguous(client, device, [len].into(), handle, dtype)]
            });
            return Self::from_raw(dispatched::<Fused, _>(views.remove(0)));
        }
        Self::from_raw(viewed(&self.on_host(), len, dtype))
    }

    pub(crate) fn from_raw(tensor: DispatchTensor) -> Self {
        match tensor.dtype().is_float() {
            true => Self::Values(Tensor::from_dispatch(tensor)),
            false => Self::Codes(Tensor::from_dispatch(tensor)),
        }
    }

    pub(crate) fn into_raw(self) -> DispatchTensor {
        either!(self, |tensor| raw(tensor))
    }

    /// With its elements at the start of its buffer. It must be on Flex.
    fn on_host(self) -> FlexTensor {
        let tensor = primitive::<Flex, _>(self.into_raw());
        match tensor.is_contiguous() && tensor.layout().start_offset() == 0 {
            true => tensor,
            false => tensor.to_contiguous(),
        }
    }
}

/// `tensor` on `device` and outside autodiff, in the type that it has.
pub fn moved<const D: usize>(tensor: Tensor<D>, device: &Device) -> Tensor<D> {
    let (tensor, device) = (tensor.inner(), device.clone().inner());
    if tensor.device() == device {
        return tensor;
    }
    let shape = tensor.shape();
    Flat::from(tensor).moved_to(&device).into_values(shape)
}

/// The start of the buffer of `tensor`, as `len` elements of `dtype`.
fn viewed(tensor: &FlexTensor, len: usize, dtype: DType) -> DispatchTensor {
    let layout = Layout::contiguous([len].into());
    dispatched::<Flex, _>(FlexTensor::from_arc(tensor.data_arc(), layout, dtype))
}
