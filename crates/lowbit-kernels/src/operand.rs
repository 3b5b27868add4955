//! A weight as the layers' kernels take it: in floats, or in codes.

use std::ops::Range;

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Int, Tensor};

use crate::autodiff::is_tracked;
use crate::host::ranges;
use crate::matmul::matmul_bias;
use crate::{Int8Matrix, convert, matmul, matmul_accumulate};

/// A float product decodes about this many elements of a coded weight at a time.
const BAND: usize = 1 << 22;

/// A weight of `[outputs, inputs]`, or a table of `[ids, width]`.
#[derive(Clone, Debug)]
pub struct Operand {
    /// Beside codes it only stands in for the weight: it has its type, and gets its gradient.
    values: Tensor<2>,
    codes: Option<Coded>,
}

/// A matrix that is stored in fewer bits than a float has.
#[derive(Clone, Debug)]
pub enum Coded {
    /// With a scale for each row.
    Int8(Int8Matrix),
}

impl Coded {
    /// Its rows and columns.
    pub fn dims(&self) -> [usize; 2] {
        match self {
            Self::Int8(matrix) => matrix.dims(),
        }
    }

    /// The values that it stands for.
    pub fn dequantize(&self, dtype: DType) -> Tensor<2> {
        match self {
            Self::Int8(matrix) => matrix.dequantize(dtype),
        }
    }

    fn rows(&self, run: &Range<usize>) -> Self {
        match self {
            Self::Int8(matrix) => Self::Int8(matrix.rows(run.start, run.len())),
        }
    }

    fn bands(&self, dtype: DType) -> impl Iterator<Item = (Range<usize>, Tensor<2>)> {
        let [rows, columns] = self.dims();
        let decoded = move |run| self.rows(&run).dequantize(dtype);
        ranges(rows, BAND.div_ceil(columns)).map(move |run| (run.clone(), decoded(run)))
    }
}

impl From<Tensor<2>> for Operand {
    fn from(values: Tensor<2>) -> Self {
        Self { values, codes: None }
    }
}

impl Operand {
    /// A weight that computes in the type of `stand_in`. If that is tracked, it gets the gradient of
    /// the whole weight, whatever its own shape.
    pub fn coded(codes: Coded, stand_in: Tensor<2>) -> Self {
        Self { values: stand_in, codes: Some(codes) }
    }

    /// Its rows and columns.
    pub fn dims(&self) -> [usize; 2] {
        self.codes.as_ref().map_or_else(|| self.values.dims(), Coded::dims)
    }

    /// The type that it computes in.
    pub fn dtype(&self) -> DType {
        self.values.dtype()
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
        let Some(codes) = &self.codes else {
            return matmul(x, self.values.clone().transpose(), dtype);
        };
        let parts = codes.bands(x.dtype()).map(|(_, it)| matmul(x.clone(), it.transpose(), dtype));
        Tensor::cat(parts.collect(), 1)
    }

    /// The same plus `bias`, in the type of `x`.
    pub(crate) fn project_with_bias(&self, x: Tensor<2>, bias: Tensor<1>) -> Tensor<2> {
        let Some(codes) = &self.codes else {
            return matmul_bias(x, self.values.clone().transpose(), bias);
        };
        let part = |(run, weight): (_, Tensor<2>)| {
            matmul_bias(x.clone(), weight.transpose(), bias.clone().slice([run]))
        };
        Tensor::cat(codes.bands(x.dtype()).map(part).collect(), 1)
    }

    /// `grad · weight` as a tensor of `dtype`.
    pub(crate) fn pull_back(&self, grad: Tensor<2>, dtype: DType) -> Tensor<2> {
        match self.codes {
            None => matmul(grad, self.values.clone(), dtype),
            Some(_) => convert(self.add_pulled_back(None, grad), dtype),
        }
    }

    /// The same in FP32, added to any `sums`.
    pub(crate) fn add_pulled_back(&self, sums: Option<Tensor<2>>, grad: Tensor<2>) -> Tensor<2> {
        let Some(codes) = &self.codes else { return add_product(sums, grad, self.values.clone()) };
        let sums = codes.bands(grad.dtype()).fold(sums, |sums, (run, weight)| {
            Some(add_product(sums, grad.clone().narrow(1, run.start, run.len()), weight))
        });
        sums.expect("a weight has rows")
    }

    /// The rows that `ids` names.
    pub(crate) fn select(&self, ids: Tensor<1, Int>) -> Tensor<2> {
        match &self.codes {
            None => self.values.clone().select(0, ids),
            Some(Coded::Int8(matrix)) => matrix.select(ids).dequantize(self.dtype()),
        }
    }

    /// A run of its rows.
    pub(crate) fn rows(&self, run: &Range<usize>) -> Self {
        match &self.codes {
            None => self.values.clone().narrow(0, run.start, run.len()).into(),
            Some(codes) => Self::coded(codes.rows(run), self.values.clone()),
        }
    }

    pub(crate) fn is_tracked(&self) -> bool {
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

/// `lhs × rhs` in FP32, added to any `sums`.
pub(crate) fn add_product(sums: Option<Tensor<2>>, lhs: Tensor<2>, rhs: Tensor<2>) -> Tensor<2> {
    match sums {
        Some(sums) => matmul_accumulate(sums, lhs, rhs),
        None => matmul(lhs, rhs, DType::F32),
    }
}
