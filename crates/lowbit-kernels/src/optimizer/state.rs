//! The tensors that an optimizer keeps for one parameter.

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Device, Tensor};

use super::layout::{Layout, Part};
use crate::{Flat, convert, padded};

/// A parameter's moments, and what its weight format keeps beside the weight.
#[derive(Clone, Debug)]
pub struct ParameterState {
    layout: Layout,
    /// One for each of the layout's parts.
    tensors: Vec<Flat>,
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
            _ if name == Part::Master.name() => Flat::Values(master()),
            DType::U8 => Flat::Codes(Tensor::zeros([len], (&device, dtype))),
            _ => Flat::Values(Tensor::zeros([len], (&device, dtype))),
        };
        Self::from_tensors(layout, layout.tensors().map(first))
    }

    /// State from its `tensors`, such as saved ones.
    ///
    /// # Panics
    /// If they are not those of [`Layout::tensors`], or the layout breaks a rule that its fields state.
    pub fn from_tensors(layout: Layout, tensors: impl IntoIterator<Item = Flat>) -> Self {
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
    pub fn tensors(&self) -> impl Iterator<Item = (&'static str, &Flat)> {
        self.layout.tensors().map(|(name, ..)| name).zip(&self.tensors)
    }

    /// Those tensors, of which these are then the only handles.
    pub fn into_tensors(self) -> impl Iterator<Item = Flat> {
        self.tensors.into_iter()
    }

    /// Whether an update can overwrite every tensor, with no copy.
    pub fn is_unshared(&self) -> bool {
        self.tensors.iter().all(|tensor| match tensor {
            Flat::Values(tensor) => tensor.can_mut(),
            Flat::Codes(tensor) => tensor.can_mut(),
        })
    }

    /// What the fused update takes, and the [rest](Layout::matrix_parts) on `device`.
    pub(super) fn split(mut self, device: &Device) -> (Self, Vec<DispatchTensor>) {
        let rest = self.tensors.split_off(self.layout.parts().count());
        let rest = rest.into_iter().map(|tensor| tensor.moved_to(device).into_raw()).collect();
        (Self { layout: self.layout.by_elements(), ..self }, rest)
    }

    /// Undoes [`split`](Self::split).
    pub(super) fn join(
        self,
        layout: Layout,
        rest: impl IntoIterator<Item = DispatchTensor>,
    ) -> Self {
        Self::from_tensors(layout, self.into_tensors().chain(rest.into_iter().map(Flat::from_raw)))
    }

    /// Its tensors on `device`.
    pub(super) fn into_parts(self, device: &Device) -> [Option<DispatchTensor>; Part::ALL.len()] {
        let mut tensors = self.tensors.into_iter();
        self.layout
            .map_parts(|_, _| tensors.next().expect("it has each part").moved_to(device).into_raw())
    }
}
