//! A tensor that a kernel can do without: `backend_extension` takes no `Option`.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, ExtensionType};
use burn::tensor::Tensor;

use crate::autodiff::raw;

#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "cubecl"))]
pub(crate) enum Optional<B: Backend> {
    Absent,
    Present(FloatTensor<B>),
}

impl<B: Backend> Optional<B> {
    pub fn get(self) -> Option<FloatTensor<B>> {
        if let Self::Present(tensor) = self { Some(tensor) } else { None }
    }
}

pub(crate) fn optional<const D: usize>(tensor: Option<Tensor<D>>) -> Optional<Dispatch> {
    tensor.map_or(Optional::Absent, |tensor| Optional::Present(raw(tensor)))
}
