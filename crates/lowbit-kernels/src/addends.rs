//! What is added to a product before it is rounded.

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Tensor};

use crate::accumulate;
use crate::autodiff::{is_tracked, raw};

/// What a linear layer adds to its product. Both have the type of its input.
#[derive(Clone, Debug, Default)]
pub struct Addends {
    /// One value for each column.
    pub bias: Option<Tensor<1>>,
    /// One for each result, such as a residual stream.
    pub matrix: Option<Tensor<2>>,
}

impl From<Option<Tensor<1>>> for Addends {
    fn from(bias: Option<Tensor<1>>) -> Self {
        Self { bias, matrix: None }
    }
}

impl Addends {
    /// Only a matrix.
    pub fn matrix(matrix: Option<Tensor<2>>) -> Self {
        Self { bias: None, matrix }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bias.is_none() && self.matrix.is_none()
    }

    pub(crate) fn check(&self, shape: [usize; 2], dtype: DType) {
        let Self { bias, matrix } = self;
        assert!(bias.iter().all(|it| it.dims() == [shape[1]]), "a bias has one value per column");
        assert!(matrix.iter().all(|it| it.dims() == shape), "an addend has the product's shape");
        let mut types = bias.iter().map(Tensor::dtype).chain(matrix.iter().map(Tensor::dtype));
        assert!(types.all(|it| it == dtype), "a layer's input and its addends have one type");
    }

    /// Whether the bias and the matrix want gradients, and those two as inputs of the operation that has
    /// made `output`.
    pub(crate) fn into_inputs(self, output: &Tensor<2>) -> ([bool; 2], [DispatchTensor; 2]) {
        let Self { bias, matrix } = self;
        let wanted =
            [bias.as_ref().is_some_and(is_tracked), matrix.as_ref().is_some_and(is_tracked)];
        let inputs = [bias.map(Tensor::into_dispatch), matrix.map(Tensor::into_dispatch)];
        (wanted, inputs.map(|input| input.unwrap_or_else(|| raw(output.clone()))))
    }

    /// For a `product` that can add only a bias.
    pub(crate) fn after(self, product: impl FnOnce(Option<Tensor<1>>) -> Tensor<2>) -> Tensor<2> {
        self.matrix.into_iter().fold(product(self.bias), accumulate)
    }
}
