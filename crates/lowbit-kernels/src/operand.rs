//! A weight as the layers' kernels take it: in floats, or in codes.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Int, Tensor};

use crate::autodiff::is_tracked;
use crate::matmul::{add_product, matmul_plus};
use crate::{Addends, Coded, Int8Matrix, Ranks};

/// A weight of `[outputs, inputs]`, or a table of `[ids, width]`.
#[derive(Clone, Debug)]
pub struct Operand {
    /// Beside codes it only stands in for the weight: it has its type, and gets its gradient.
    values: Tensor<2>,
    codes: Option<Box<Coded>>,
    /// For its rows and for its columns, the ranks that have the others.
    sharers: [Option<Arc<dyn Ranks>>; 2],
    lender: Option<Arc<dyn Lender>>,
}

/// Has a weight at hand again when a backward pass needs it, so that the graph need not hold it.
pub trait Lender: Debug + Send + Sync {
    /// The same values as in the forward pass.
    fn weight(&self) -> Operand;
}

impl Lender for Operand {
    fn weight(&self) -> Operand {
        self.clone()
    }
}

impl From<Tensor<2>> for Operand {
    fn from(values: Tensor<2>) -> Self {
        Self { values, codes: None, sharers: [None, None], lender: None }
    }
}

/// A frozen weight.
impl From<&Int8Matrix> for Operand {
    fn from(matrix: &Int8Matrix) -> Self {
        Self::coded(Coded::Int8(matrix.clone()), matrix.scales().unsqueeze())
    }
}

impl Operand {
    /// A weight that computes in the type of `stand_in`. If that is tracked, it gets the gradient of
    /// the whole weight, whatever its own shape.
    pub fn coded(codes: Coded, stand_in: Tensor<2>) -> Self {
        Self { codes: Some(Box::new(codes)), ..stand_in.into() }
    }

    /// For a weight of which `ranks` each have a run along `axis`. Where an INT8 product sums along that,
    /// they agree on its scales, and so must all take it together.
    #[must_use]
    pub fn split_among(mut self, ranks: Arc<dyn Ranks>, axis: usize) -> Self {
        self.sharers[axis] = Some(ranks);
        self
    }

    /// A linear layer then keeps the `lender` for its backward pass, and not the weight.
    #[must_use]
    pub fn lent_by(self, lender: Arc<dyn Lender>) -> Self {
        Self { lender: Some(lender), ..self }
    }

    pub(crate) fn sharers(&self, axis: usize) -> Option<&dyn Ranks> {
        self.sharers[axis].as_deref()
    }

    /// What a backward pass holds on to, to get it outside autodiff.
    pub(crate) fn kept(&self) -> impl FnOnce() -> Self + Send + use<> {
        let lender = self.lender.clone().unwrap_or_else(|| Arc::new(self.clone().inner()));
        let sharers = self.sharers.clone();
        move || Self { sharers, ..lender.weight().inner() }
    }

    /// Its rows and columns.
    pub fn dims(&self) -> [usize; 2] {
        self.codes.as_deref().map_or_else(|| self.values.dims(), Coded::dims)
    }

    /// The type that it computes in.
    pub fn dtype(&self) -> DType {
        self.values.dtype()
    }

    /// Its codes, if it is stored in INT8.
    pub fn int8(&self) -> Option<&Int8Matrix> {
        if let Some(Coded::Int8(matrix)) = self.codes.as_deref() { Some(matrix) } else { None }
    }

    /// Its values, outside autodiff. Codes are decoded.
    pub fn to_floats(&self) -> Tensor<2> {
        match &self.codes {
            None => self.values.clone().inner(),
            Some(codes) => codes.dequantize(self.dtype()),
        }
    }

    /// `x · weightᵀ` as a tensor of `dtype`. Not differentiable.
    pub fn project(&self, x: Tensor<2>, dtype: DType) -> Tensor<2> {
        self.project_plus(x, Addends::default(), dtype)
    }

    /// The same plus any `addends`, with which `dtype` is that of `x`.
    pub(crate) fn project_plus(&self, x: Tensor<2>, addends: Addends, dtype: DType) -> Tensor<2> {
        match &self.codes {
            None => matmul_plus(x, self.values.clone().transpose(), addends, dtype),
            Some(codes) => addends.after(|bias| codes.project(x, bias, dtype)),
        }
    }

    /// The same for `grad · weight`, which has no bias.
    pub(crate) fn pull_back_plus(
        &self,
        grad: Tensor<2>,
        addends: Addends,
        dtype: DType,
    ) -> Tensor<2> {
        assert!(addends.bias.is_none(), "a gradient has no bias");
        match &self.codes {
            None => matmul_plus(grad, self.values.clone(), addends, dtype),
            Some(codes) => addends.after(|_| codes.pull_back(None, grad, dtype)),
        }
    }

    /// `grad · weight` in FP32, added to any `sums`.
    pub(crate) fn add_pulled_back(&self, sums: Option<Tensor<2>>, grad: Tensor<2>) -> Tensor<2> {
        match &self.codes {
            None => add_product(sums, grad, self.values.clone()),
            Some(codes) => codes.pull_back(sums, grad, DType::F32),
        }
    }

    /// The rows that `ids` names.
    pub(crate) fn select(&self, ids: Tensor<1, Int>) -> Tensor<2> {
        match &self.codes {
            None => self.values.clone().select(0, ids),
            Some(codes) => codes.select(ids, self.dtype()),
        }
    }

    /// A run of its rows.
    pub(crate) fn rows(&self, run: &Range<usize>) -> Self {
        match &self.codes {
            None => self.values.clone().narrow(0, run.start, run.len()).into(),
            Some(codes) => Self::coded(codes.rows(run), self.values.clone()),
        }
    }

    /// Whether a gradient is wanted for it.
    pub fn is_tracked(&self) -> bool {
        is_tracked(&self.values)
    }

    /// What its gradient goes to.
    pub(crate) fn input(&self) -> DispatchTensor {
        self.values.clone().into_dispatch()
    }

    /// The same weight outside autodiff.
    pub(crate) fn inner(self) -> Self {
        Self { values: self.values.inner(), ..self }
    }
}
