//! The tensors that an optimizer keeps for one parameter.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use super::layout::{Layout, Part};
use crate::autodiff::raw;
use crate::{convert, padded};

/// One flat tensor of an optimizer's state, still on its device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum StateTensor {
    /// FP32 values.
    Values(Tensor<1>),
    /// Bytes.
    Codes(Tensor<1, Int>),
}

impl StateTensor {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Values(tensor) => tensor.dtype(),
            Self::Codes(tensor) => tensor.dtype(),
        }
    }

    /// How many elements it has.
    pub fn num_elements(&self) -> usize {
        match self {
            Self::Values(tensor) => tensor.dims()[0],
            Self::Codes(tensor) => tensor.dims()[0],
        }
    }

    /// A copy on the host.
    pub fn to_data(&self) -> TensorData {
        match self {
            Self::Values(tensor) => tensor.to_data(),
            Self::Codes(tensor) => tensor.to_data(),
        }
    }

    /// `data` on `device`, in the type that it has.
    pub fn from_data(data: TensorData, device: &Device) -> Self {
        // Without a type, Burn would convert to the device's default.
        let options = (&device.clone().inner(), data.dtype());
        match data.dtype() {
            DType::U8 => Self::Codes(Tensor::from_data(data, options)),
            _ => Self::Values(Tensor::from_data(data, options)),
        }
    }

    pub(super) fn from_raw(tensor: DispatchTensor) -> Self {
        match tensor.dtype() {
            DType::U8 => Self::Codes(Tensor::from_dispatch(tensor)),
            _ => Self::Values(Tensor::from_dispatch(tensor)),
        }
    }

    pub(super) fn into_raw(self) -> DispatchTensor {
        match self {
            Self::Values(tensor) => raw(tensor),
            Self::Codes(tensor) => raw(tensor),
        }
    }

    /// From another device it goes through the host, which keeps its type.
    fn into_raw_on(self, device: &Device) -> DispatchTensor {
        match self.device() == *device {
            true => self.into_raw(),
            false => Self::from_data(self.to_data(), device).into_raw(),
        }
    }

    pub(super) fn device(&self) -> Device {
        match self {
            Self::Values(tensor) => tensor.device(),
            Self::Codes(tensor) => tensor.device(),
        }
    }
}

/// A parameter's moments, and what its weight format keeps beside the weight.
#[derive(Clone, Debug)]
pub struct ParameterState {
    layout: Layout,
    /// One for each of the layout's parts.
    tensors: Vec<StateTensor>,
}

impl ParameterState {
    /// The state before the first update of a weight that starts at `value`. Only a master copy
    /// keeps the digits of `value` that the layout's type lacks.
    ///
    /// # Panics
    /// If `value` has not the layout's length, or the layout breaks a rule that its fields state.
    pub fn new<const D: usize>(layout: Layout, value: &Tensor<D>) -> Self {
        assert_eq!(value.shape().num_elements(), layout.len, "a layout fits its weight");
        let master = || {
            padded(convert(value.clone(), DType::F32).reshape([layout.len]), layout.padded_len())
        };
        Self::first(layout, &value.device(), master)
    }

    /// The state before the first update of a weight that is stored in INT8 already.
    pub fn of_int8(layout: Layout, device: &Device) -> Self {
        Self::first(layout, device, || unreachable!("it has no master copy"))
    }

    fn first(layout: Layout, device: &Device, master: impl Fn() -> Tensor<1>) -> Self {
        let device = device.clone().inner();
        let first = |(name, dtype, len)| match dtype {
            _ if name == Part::Master.name() => StateTensor::Values(master()),
            DType::U8 => StateTensor::Codes(Tensor::zeros([len], (&device, dtype))),
            _ => StateTensor::Values(Tensor::zeros([len], (&device, dtype))),
        };
        Self::from_tensors(layout, layout.tensors().map(first))
    }

    /// State from its `tensors`, such as saved ones.
    ///
    /// # Panics
    /// If they are not those of [`Layout::tensors`], or the layout breaks a rule that its fields state.
    pub fn from_tensors(layout: Layout, tensors: impl IntoIterator<Item = StateTensor>) -> Self {
        layout.check();
        let tensors = Vec::from_iter(tensors);
        let found = tensors.iter().map(|tensor| (tensor.dtype(), tensor.num_elements()));
        let wanted = layout.tensors().map(|(_, dtype, len)| (dtype, len));
        assert!(found.eq(wanted), "state fits its layout");
        Self { layout, tensors }
    }

    /// What it holds.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Its tensors, named as in [`Layout::tensors`].
    pub fn tensors(&self) -> impl Iterator<Item = (&'static str, &StateTensor)> {
        self.layout.tensors().map(|(name, ..)| name).zip(&self.tensors)
    }

    pub(super) fn into_tensors(self) -> impl Iterator<Item = StateTensor> {
        self.tensors.into_iter()
    }

    /// Whether an update can overwrite every tensor, with no copy.
    pub fn is_unshared(&self) -> bool {
        self.tensors.iter().all(|tensor| match tensor {
            StateTensor::Values(tensor) => tensor.can_mut(),
            StateTensor::Codes(tensor) => tensor.can_mut(),
        })
    }

    /// What the fused update takes, and the [rest](Layout::matrix_parts) on `device`.
    pub(super) fn split(mut self, device: &Device) -> (Self, Vec<DispatchTensor>) {
        let rest = self.tensors.split_off(self.layout.parts().count());
        let rest = rest.into_iter().map(|tensor| tensor.into_raw_on(device)).collect();
        (Self { layout: self.layout.by_elements(), ..self }, rest)
    }

    /// Undoes [`split`](Self::split).
    pub(super) fn join(
        self,
        layout: Layout,
        rest: impl IntoIterator<Item = DispatchTensor>,
    ) -> Self {
        Self::from_tensors(
            layout,
            self.into_tensors().chain(rest.into_iter().map(StateTensor::from_raw)),
        )
    }

    /// Its tensors on `device`.
    pub(super) fn into_parts(self, device: &Device) -> [Option<DispatchTensor>; Part::ALL.len()] {
        let mut tensors = self.tensors.into_iter();
        self.layout.map_parts(|_, _| tensors.next().expect("it has each part").into_raw_on(device))
    }
}
