//! The matrix of a linear layer, an embedding or a loss head, however it is stored.

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
    Param, ParamId,
};
use burn::tensor::{DType, Device, Int, Tensor};
use lowbit_kernels::{Coded, Int8Matrix, Operand};

use crate::parameters::CODES;

/// A matrix in floats or in codes. In floats it is just a `Param`, under the same path.
///
/// Burn differentiates only floats. So beside codes, one row of zeros stands at that path: it has the
/// type that the layer computes in, says whether the matrix is trained, and gets the whole gradient.
#[derive(Clone, Debug)]
pub struct Weight {
    values: Param<Tensor<2>>,
    codes: Option<Codes>,
}

#[derive(Module, Debug)]
enum Codes {
    Int8(Int8Codes),
}

#[derive(Module, Debug)]
struct Int8Codes {
    words: Param<Tensor<2, Int>>,
    scales: Param<Tensor<1>>,
}

impl From<Coded> for Codes {
    fn from(Coded::Int8(matrix): Coded) -> Self {
        Self::Int8(Int8Codes {
            words: Param::initialized(ParamId::new(), matrix.words()),
            scales: Param::initialized(ParamId::new(), matrix.scales()).set_require_grad(false),
        })
    }
}

impl From<Param<Tensor<2>>> for Weight {
    fn from(values: Param<Tensor<2>>) -> Self {
        Self { values, codes: None }
    }
}

impl Weight {
    /// A frozen matrix whose layer computes in `dtype` on `device`.
    pub fn from_codes(codes: Coded, dtype: DType, device: &Device) -> Self {
        let stand_in = Tensor::zeros([1, codes.dims()[1]], (device, dtype));
        let values = Param::from_tensor(stand_in).set_require_grad(false);
        Self { values, codes: Some(codes.into()) }
    }

    /// The same matrix frozen in INT8, with a scale for each row.
    #[must_use]
    pub fn frozen_in_int8(self) -> Self {
        let matrix =
            self.int8().unwrap_or_else(|| Int8Matrix::quantize(self.operand().to_floats()));
        Self::from_codes(Coded::Int8(matrix), self.values.dtype(), &self.values.lazy_device())
    }

    /// The parameter at its path: its values, or what stands in for its codes.
    pub fn param(&self) -> &Param<Tensor<2>> {
        &self.values
    }

    /// Its codes, without a copy, unless it is in floats.
    pub fn codes(&self) -> Option<Coded> {
        let columns = self.values.lazy_shape()[1];
        self.codes.as_ref().map(|Codes::Int8(Int8Codes { words, scales })| {
            Coded::Int8(Int8Matrix::from_words(words.val(), scales.val(), columns))
        })
    }

    /// Those codes, if they are INT8.
    pub fn int8(&self) -> Option<Int8Matrix> {
        self.codes().map(|Coded::Int8(matrix)| matrix)
    }

    /// The matrix as the kernels take it.
    pub fn operand(&self) -> Operand {
        match self.codes() {
            None => self.values.val().into(),
            Some(codes) => Operand::coded(codes, self.values.val()),
        }
    }
}

/// By hand, since the derived one would give the values a longer path.
impl Module for Weight {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.values.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self { values: self.values.fork(device), codes: self.codes.fork(device) }
    }

    fn to_device(self, device: &Device) -> Self {
        Self { values: self.values.to_device(device), codes: self.codes.to_device(device) }
    }

    fn train(self) -> Self {
        Self { values: self.values.train(), ..self }
    }

    fn valid(&self) -> Self {
        Self { values: self.values.valid(), codes: self.codes.clone() }
    }

    fn materialize(self) -> Self {
        Self { values: self.values.materialize(), ..self }
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.values.visit(visitor);
        visitor.enter_module("codes", CODES);
        self.codes.visit(visitor);
        visitor.exit_module("codes", CODES);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let values = Module::map(self.values, mapper);
        mapper.enter_module("codes", CODES);
        let codes = Module::map(self.codes, mapper);
        mapper.exit_module("codes", CODES);
        Self { values, codes }
    }
}

impl ModuleDisplayDefault for Weight {
    fn content(&self, content: Content) -> Option<Content> {
        match &self.codes {
            None => self.values.content(content),
            Some(codes) => content.add_single(codes).optional(),
        }
    }
}

impl ModuleDisplay for Weight {}
