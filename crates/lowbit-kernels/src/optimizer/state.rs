//! The tensors that an optimizer keeps for one parameter.

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use super::layout::{Layout, Part};
use crate::autodiff::raw;
use crate::convert;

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

    /// Without a type, Burn would convert to the device's default.
    fn from_data(data: TensorData, device: &Device) -> Self {
        match data.dtype() {
            DType::U8 => Self::Codes(Tensor::from_data(data, (device, DType::U8))),
            dtype => Self::Values(Tensor::from_data(data, (device, dtype))),
        }
    }
}

/// A parameter's moments, and what its weight format keeps beside the weight.
#[derive(Clone, Debug)]
pub struct ParameterState {
    layout: Layout,
    device: Device,
    tensors: [Option<StateTensor>; Part::ALL.len()],
}

impl ParameterState {
    /// The state before the first update of a weight that starts at `value`. Only a master copy
    /// keeps the digits of `value` that the layout's type lacks.
    ///
    /// # Panics
    /// If `value` has not the layout's length, or the layout breaks a rule that its fields state.
    pub fn new<const D: usize>(layout: Layout, value: &Tensor<D>) -> Self {
        assert_eq!(value.shape().num_elements(), layout.len, "a layout fits its weight");
        let mut state = Self::empty(layout, &value.device());
        for (part, len) in layout.parts() {
            let options = (&state.device, part.dtype());
            state.tensors[part as usize] = Some(match part {
                Part::Master => {
                    let flat = convert(value.clone(), DType::F32).reshape([layout.len]);
                    StateTensor::Values(match len - layout.len {
                        0 => flat,
                        padding => Tensor::cat(vec![flat, Tensor::zeros([padding], options)], 0),
                    })
                }
                Part::Moments | Part::Scales => StateTensor::Values(Tensor::zeros([len], options)),
                Part::Corrections | Part::Codes => {
                    StateTensor::Codes(Tensor::zeros([len], options))
                }
            });
        }
        state
    }

    /// State on `device` from saved tensors, which `fetch` is asked for by name.
    ///
    /// # Errors
    /// The name of a tensor that is missing or does not fit the layout, and what is wrong with it.
    ///
    /// # Panics
    /// If the layout breaks a rule that its fields state.
    pub fn restore(
        layout: Layout,
        device: &Device,
        mut fetch: impl FnMut(&str) -> Option<TensorData>,
    ) -> Result<Self, (&'static str, String)> {
        let mut state = Self::empty(layout, device);
        for (part, len) in layout.parts() {
            let (name, dtype) = (part.name(), part.dtype());
            let data = fetch(name).ok_or((name, "is missing".to_owned()))?;
            if data.dtype() != dtype || data.shape().as_slice() != [len] {
                let found = format!("{:?} {:?}", data.dtype(), data.shape().as_slice());
                return Err((name, format!("is {found}, and should be {dtype:?} [{len}]")));
            }
            state.tensors[part as usize] = Some(StateTensor::from_data(data, &state.device));
        }
        Ok(state)
    }

    fn empty(layout: Layout, device: &Device) -> Self {
        layout.check();
        Self { layout, device: device.clone().inner(), tensors: Default::default() }
    }

    /// What it holds.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Its tensors, named as in [`Layout::tensors`].
    pub fn tensors(&self) -> impl Iterator<Item = (&'static str, &StateTensor)> {
        let tensors = Part::ALL.into_iter().zip(&self.tensors);
        tensors.filter_map(|(part, tensor)| Some((part.name(), tensor.as_ref()?)))
    }

    /// Whether an update can overwrite every tensor, with no copy.
    pub fn is_unshared(&self) -> bool {
        self.tensors().all(|(_, tensor)| match tensor {
            StateTensor::Values(tensor) => tensor.can_mut(),
            StateTensor::Codes(tensor) => tensor.can_mut(),
        })
    }

    /// The same state on `device`. It goes through the host, which keeps the types of its tensors.
    pub(super) fn into_device(mut self, device: Device) -> Self {
        if self.device != device {
            for tensor in self.tensors.iter_mut().flatten() {
                *tensor = StateTensor::from_data(tensor.to_data(), &device);
            }
        }
        Self { device, ..self }
    }

    pub(super) fn take(&mut self, part: Part) -> Option<DispatchTensor> {
        self.tensors[part as usize].take().map(|tensor| match tensor {
            StateTensor::Values(tensor) => raw(tensor),
            StateTensor::Codes(tensor) => raw(tensor),
        })
    }

    pub(super) fn put(&mut self, part: Part, tensor: DispatchTensor) {
        self.tensors[part as usize] = Some(match part.dtype() {
            DType::U8 => StateTensor::Codes(Tensor::from_dispatch(tensor)),
            _ => StateTensor::Values(Tensor::from_dispatch(tensor)),
        });
    }
}
