//! Between the tensors of a file and Burn's.

use std::io;
use std::path::Path;

use burn::backend::Flex;
use burn::backend::tensor::FloatTensor;
use burn::tensor::{DType, TensorData};
use burn_lowbit::{Int8Matrix, Precision, StateTensor};
use neox_hf::{Dtype, Tensor, TensorInfo, write_safetensors};

const TYPES: [(DType, Dtype); 5] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
];

pub(crate) fn file_type(dtype: DType) -> Dtype {
    TYPES.iter().find(|(ours, _)| *ours == dtype).expect("a run holds no other type").1
}

/// The precision whose weights have this type.
pub(crate) fn precision(dtype: Dtype) -> Option<Precision> {
    [Precision::Fp32, Precision::Fp16, Precision::Bf16]
        .into_iter()
        .find(|precision| file_type(precision.dtype()) == dtype)
}

pub(crate) fn to_burn(Tensor { dtype, shape, bytes }: Tensor) -> TensorData {
    let (dtype, _) = TYPES.iter().find(|(_, theirs)| *theirs == dtype).expect("all are listed");
    TensorData::from_bytes_vec(bytes, shape, *dtype)
}

/// A tensor that stays on its device until the writer gets to it.
pub(super) struct Deferred {
    info: TensorInfo,
    fetch: Box<dyn Fn() -> Bytes>,
}

impl Deferred {
    pub fn floats<const D: usize>(name: String, tensor: burn::Tensor<D>) -> Self {
        let info =
            TensorInfo { name, dtype: file_type(tensor.dtype()), shape: tensor.dims().into() };
        let tensor = tensor.inner();
        let fetch = move || {
            Bytes::of(tensor.clone().try_into_primitive::<Flex>().ok(), || tensor.to_data())
        };
        Self { info, fetch: Box::new(fetch) }
    }

    pub fn codes(name: String, matrix: Int8Matrix) -> Self {
        let info = TensorInfo { name, dtype: Dtype::I8, shape: matrix.dims().into() };
        let fetch = move || Bytes::Copied(TensorData::new(matrix.codes(), matrix.dims()));
        Self { info, fetch: Box::new(fetch) }
    }

    pub fn state(name: String, tensor: StateTensor) -> Self {
        if let StateTensor::Values(values) = tensor {
            return Self::floats(name, values);
        }
        let (dtype, shape) = (file_type(tensor.dtype()), vec![tensor.num_elements()]);
        let fetch = move || {
            let on_host = match &tensor {
                StateTensor::Codes(codes) => codes.clone().try_into_primitive::<Flex>().ok(),
                _ => None,
            };
            Bytes::of(on_host, || tensor.to_data())
        };
        Self { info: TensorInfo { name, dtype, shape }, fetch: Box::new(fetch) }
    }
}

pub(super) fn write(path: &Path, tensors: Vec<Deferred>) -> io::Result<()> {
    let (infos, fetchers): (Vec<_>, Vec<_>) =
        tensors.into_iter().map(|tensor| (tensor.info, tensor.fetch)).unzip();
    write_safetensors(path, &infos, |index| Ok(fetchers[index]()))
}

enum Bytes {
    InPlace(FloatTensor<Flex>),
    Copied(TensorData),
}

impl Bytes {
    /// Flex's `to_data` copies a tensor twice. For a table's 32-bit moments, that would be the peak
    /// of the whole run.
    fn of(on_host: Option<FloatTensor<Flex>>, copy: impl FnOnce() -> TensorData) -> Self {
        let fills_its_buffer = |tensor: &FloatTensor<Flex>| {
            let len = tensor.layout().num_elements() * tensor.dtype().size();
            tensor.is_contiguous() && tensor.bytes().len() == len
        };
        on_host.filter(fills_its_buffer).map_or_else(|| Self::Copied(copy()), Self::InPlace)
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::InPlace(tensor) => tensor.bytes(),
            Self::Copied(data) => data.as_bytes(),
        }
    }
}
