//! The matrix of a linear layer, an embedding or a loss head, however it is stored.

use std::sync::Arc;

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
    Param, ParamId,
};
use burn::tensor::{DType, Device, Int, Tensor};
use lowbit_kernels::{Coded, DynamicMap, Int8Matrix, Lender, Nf4Matrix, Operand, Quantized};

use crate::parallel::Loan;
use crate::parameters::{CODES, code_id, vacant_codes};

/// A matrix in floats or in codes. In floats it is just a `Param`, under the same path.
///
/// An optimizer with [`WeightFormat::Int8`](crate::WeightFormat::Int8) turns it into codes, and trains those.
///
/// Burn differentiates only floats. So beside codes, one row of zeros stands at that path: it has the
/// type that the layer computes in, says whether the matrix is trained, and gets the whole gradient.
#[derive(Clone, Debug)]
pub struct Weight {
    values: Param<Tensor<2>>,
    /// Boxed, as every pass clones the layers.
    codes: Option<Box<Codes>>,
}

#[derive(Module, Debug)]
enum Codes {
    Int8(Int8Codes),
    Nf4(Nf4Codes),
}

#[derive(Module, Debug)]
struct Int8Codes {
    words: Param<Tensor<2, Int>>,
    scales: Param<Tensor<1>>,
}

#[derive(Module, Debug)]
struct Nf4Codes {
    words: Param<Tensor<1, Int>>,
    scale_codes: Param<Tensor<1, Int>>,
    scale_peaks: Param<Tensor<1>>,
    offset: Param<Tensor<1>>,
    rows: usize,
}

impl Codes {
    fn new(codes: Coded, stand_in: ParamId) -> Box<Self> {
        let id = |part| code_id(stand_in, part);
        let frozen = |part, it: Tensor<1>| Param::initialized(id(part), it).set_require_grad(false);
        Box::new(match codes {
            Coded::Int8(matrix) => Self::Int8(Int8Codes {
                words: Param::initialized(id(1), matrix.words()),
                scales: frozen(2, matrix.scales()),
            }),
            Coded::Nf4(matrix) => Self::Nf4(Nf4Codes {
                words: Param::initialized(id(1), matrix.words()),
                scale_codes: Param::initialized(id(2), matrix.scales().codes),
                scale_peaks: frozen(3, matrix.scales().scales),
                offset: frozen(4, matrix.offset()),
                rows: matrix.dims()[0],
            }),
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
        Self { codes: Some(Codes::new(codes, values.id)), values }
    }

    /// The same matrix frozen in INT8, with a scale for each row.
    #[must_use]
    pub fn frozen_in_int8(self) -> Self {
        let matrix =
            self.int8().unwrap_or_else(|| Int8Matrix::quantize(self.operand().to_floats()));
        Self::from_codes(Coded::Int8(matrix), self.values.dtype(), &self.values.lazy_device())
    }

    /// The same matrix frozen in NF4, as in QLoRA.
    #[must_use]
    pub fn frozen_in_nf4(self) -> Self {
        let matrix = match self.codes() {
            Some(Coded::Nf4(matrix)) => matrix,
            _ => Nf4Matrix::quantize(self.operand().to_floats()),
        };
        Self::from_codes(Coded::Nf4(matrix), self.values.dtype(), &self.values.lazy_device())
    }

    /// The parameter at its path: its values, or what stands in for its codes.
    pub fn param(&self) -> &Param<Tensor<2>> {
        &self.values
    }

    /// Its codes, without a copy, unless it is in floats.
    pub fn codes(&self) -> Option<Coded> {
        let columns = self.values.lazy_shape()[1];
        self.codes.as_deref().map(|codes| match codes {
            Codes::Int8(Int8Codes { words, scales }) => {
                Coded::Int8(Int8Matrix::from_words(words.val(), scales.val(), columns))
            }
            Codes::Nf4(Nf4Codes { words, scale_codes, scale_peaks, offset, rows }) => {
                let (codes, scales) = (scale_codes.val(), scale_peaks.val());
                let scales = Quantized { codes, scales, map: DynamicMap::Signed };
                Coded::Nf4(Nf4Matrix::from_words(
                    words.val(),
                    scales,
                    offset.val(),
                    [*rows, columns],
                ))
            }
        })
    }

    /// Whether it is stored as INT8 codes.
    pub fn is_int8(&self) -> bool {
        matches!(self.codes.as_deref(), Some(Codes::Int8(_)))
    }

    /// Whether it is stored as NF4 codes.
    pub fn is_nf4(&self) -> bool {
        matches!(self.codes.as_deref(), Some(Codes::Nf4(_)))
    }

    /// Its codes, if they are INT8.
    pub fn int8(&self) -> Option<Int8Matrix> {
        if let Some(Coded::Int8(matrix)) = self.codes() { Some(matrix) } else { None }
    }

    /// The matrix as the kernels take it.
    pub fn operand(&self) -> Operand {
        let operand = match self.codes() {
            None => self.values.val().into(),
            Some(codes) => Operand::coded(codes, self.values.val()),
        };
        Loan::of(self).into_iter().fold(operand, |operand, loan| operand.lent_by(Arc::new(loan)))
    }
}

impl Lender for Loan<Weight> {
    fn weight(&self) -> Operand {
        self.whole().operand()
    }
}

/// By hand, since the derived one would give the values a longer path.
impl Module for Weight {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.values.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        let codes = self.codes.map(|codes| Box::new(codes.fork(device)));
        Self { values: self.values.fork(device), codes }
    }

    fn to_device(self, device: &Device) -> Self {
        let codes = self.codes.map(|codes| Box::new(codes.to_device(device)));
        Self { values: self.values.to_device(device), codes }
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
        self.codes.iter().for_each(|codes| codes.visit(visitor));
        visitor.exit_module("codes", CODES);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let (id, before) = (self.values.id, self.values.lazy_shape().dims());
        let values = Module::map(self.values, mapper);
        // A mapper can only replace what is there. So where the optimizer has left a stand-in for floats, it
        // finds a place for their codes. Floats that were parked had left one element.
        let [rows, columns] = values.lazy_shape().dims();
        let was_matrix =
            before[0] > 1 && before[1] == columns || before == [1, 1] && values.id == id;
        let is_stand_in = was_matrix && rows == 1 && columns > 1;
        let codes = self
            .codes
            .or_else(|| is_stand_in.then(|| Codes::new(Coded::Int8(vacant_codes()), values.id)));
        mapper.enter_module("codes", CODES);
        let codes = codes.map(|codes| Box::new(codes.map(mapper)));
        mapper.exit_module("codes", CODES);
        Self { values, codes }
    }
}

impl ModuleDisplayDefault for Weight {
    fn content(&self, content: Content) -> Option<Content> {
        match self.codes.as_deref() {
            None => self.values.content(content),
            Some(codes) => content.add_single(codes).optional(),
        }
    }
}

impl ModuleDisplay for Weight {}
