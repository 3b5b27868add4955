//! Between the tensors of a file and Burn's.

use std::io;
use std::path::Path;

use burn::tensor::{DType, TensorData};
use burn_lowbit::Precision;
use neox_hf::{Dtype, Tensor, TensorInfo, write_safetensors};

const TYPES: [(DType, Dtype); 4] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::U8, Dtype::U8),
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
    fetch: Box<dyn Fn() -> TensorData>,
}

impl Deferred {
    pub fn new(
        name: String,
        dtype: DType,
        shape: Vec<usize>,
        fetch: impl Fn() -> TensorData + 'static,
    ) -> Self {
        Self { info: TensorInfo { name, dtype: file_type(dtype), shape }, fetch: Box::new(fetch) }
    }
}

pub(super) fn write(path: &Path, tensors: Vec<Deferred>) -> io::Result<()> {
    let (infos, fetchers): (Vec<_>, Vec<_>) =
        tensors.into_iter().map(|tensor| (tensor.info, tensor.fetch)).unzip();
    write_safetensors(path, &infos, |index| Ok(Bytes(fetchers[index]())))
}

struct Bytes(TensorData);

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}
