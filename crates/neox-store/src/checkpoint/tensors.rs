//! Between the tensors of a file and Burn's.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::Arc;

use burn::backend::Flex;
use burn::backend::tensor::FloatTensor;
use burn::tensor::{DType, TensorData};
use burn_lowbit::nn::Coded;
use burn_lowbit::optim::{StateTensor, WholeState};
use burn_lowbit::parallel::join_shards;
use burn_lowbit::{Precision, Ranks, Split};
use neox_config::Parameter;
use neox_hf::{Dtype, Tensor, TensorInfo, write_safetensors};

const TYPES: [(DType, Dtype); 5] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
];

/// The type in a file of a tensor of a run.
pub fn file_type(dtype: DType) -> Dtype {
    TYPES.iter().find(|(ours, _)| *ours == dtype).expect("a run holds no other type").1
}

/// The precision whose weights have this type.
pub(crate) fn precision(dtype: Dtype) -> Option<Precision> {
    [Precision::Fp32, Precision::Fp16, Precision::Bf16]
        .into_iter()
        .find(|precision| file_type(precision.dtype()) == dtype)
}

pub(crate) fn burn_type(dtype: Dtype) -> DType {
    TYPES.iter().find(|(_, theirs)| *theirs == dtype).expect("all are listed").0
}

pub(crate) fn to_burn(Tensor { dtype, shape, bytes }: Tensor) -> TensorData {
    TensorData::from_bytes_vec(bytes, shape, burn_type(dtype))
}

/// A tensor that stays on its device until the writer gets to it.
pub(super) struct Deferred {
    info: TensorInfo,
    /// What is shared comes to the leader, and maybe to no other rank.
    fetch: Box<dyn Fn() -> Option<Bytes>>,
    /// Whether fetching it takes other ranks.
    is_shared: bool,
}

impl Deferred {
    pub fn floats<const D: usize>(name: String, tensor: burn::Tensor<D>) -> Self {
        let info =
            TensorInfo { name, dtype: file_type(tensor.dtype()), shape: tensor.dims().into() };
        let tensor = tensor.inner();
        let fetch = move || {
            Some(Bytes::of(tensor.clone().try_into_primitive::<Flex>().ok(), || tensor.to_data()))
        };
        Self { info, fetch: Box::new(fetch), is_shared: false }
    }

    /// A weight of which each of `ranks` has a shard.
    pub fn joined<const D: usize>(
        name: String,
        shard: burn::Tensor<D>,
        split: Split,
        ranks: Arc<dyn Ranks>,
    ) -> Self {
        let (dtype, shape) = (file_type(shard.dtype()), split.shard_shape(&shard.dims(), 1));
        let fetch = move || join_shards(&shard.to_data(), &split, &*ranks).map(Bytes::Copied);
        Self { info: TensorInfo { name, dtype, shape }, fetch: Box::new(fetch), is_shared: true }
    }

    /// The codes of `matrix`, and their scales.
    pub fn coded(matrix: &Parameter, codes: Coded) -> Vec<Self> {
        let (name, dims) = (matrix.path.clone(), codes.dims());
        match codes {
            Coded::Int8(codes) => {
                let scales = Self::floats(matrix.scales().path, codes.scales());
                let fetch = Box::new(move || {
                    let is_padded = codes.words().dims()[1] * size_of::<i32>() > dims[1];
                    let on_host = codes.words().try_into_primitive::<Flex>().ok();
                    let copy = || TensorData::new(codes.codes(), dims);
                    Some(Bytes::of(on_host.filter(|_| !is_padded), copy))
                });
                let info = TensorInfo { name, dtype: Dtype::I8, shape: dims.into() };
                vec![scales, Self { info, fetch, is_shared: false }]
            }
            Coded::Nf4(codes) => {
                let ([bytes, peaks, offset], scales) = (matrix.nf4_scales(), codes.scales());
                let len = matrix.elements().div_ceil(2);
                vec![
                    Self::floats(peaks.path, scales.scales),
                    Self::floats(offset.path, codes.offset()),
                    Self::copied(bytes.path, Dtype::U8, bytes.shape, move || {
                        scales.codes.to_data()
                    }),
                    Self::copied(name, Dtype::U8, vec![len], move || {
                        TensorData::new(codes.packed(), [len])
                    }),
                ]
            }
        }
    }

    fn copied(
        name: String,
        dtype: Dtype,
        shape: Vec<usize>,
        copy: impl Fn() -> TensorData + 'static,
    ) -> Self {
        let fetch = Box::new(move || Some(Bytes::Copied(copy())));
        Self { info: TensorInfo { name, dtype, shape }, fetch, is_shared: false }
    }

    pub fn state(state: WholeState) -> Self {
        let (name, dtype) = (state.name.clone(), file_type(state.dtype()));
        let tensor = match state.at_hand().cloned() {
            Some(StateTensor::Values(values)) => return Self::floats(name, values),
            Some(tensor) => tensor,
            None => {
                let info = TensorInfo { name, dtype, shape: vec![state.num_elements()] };
                let fetch = move || state.gather_on_first().map(Bytes::Copied);
                return Self { info, fetch: Box::new(fetch), is_shared: true };
            }
        };
        let info = TensorInfo { name, dtype, shape: vec![tensor.num_elements()] };
        let fetch = move || {
            let on_host = match &tensor {
                StateTensor::Codes(codes) => codes.clone().try_into_primitive::<Flex>().ok(),
                _ => None,
            };
            Some(Bytes::of(on_host, || tensor.to_data()))
        };
        Self { info, fetch: Box::new(fetch), is_shared: false }
    }
}

/// The tensors of one file. Every rank fetches the shared ones, in one order, whether or not it
/// writes them, and even if writing fails.
pub(super) struct TensorFile(std::vec::IntoIter<Deferred>);

impl TensorFile {
    pub fn new(mut tensors: Vec<Deferred>) -> Self {
        // The order in which the writer asks for them.
        tensors.sort_by_key(|tensor| Reverse(tensor.info.dtype.size()));
        Self(tensors.into_iter())
    }

    /// Those that are yet to be written.
    pub fn infos(&self) -> impl Iterator<Item = &TensorInfo> {
        self.0.as_slice().iter().map(|tensor| &tensor.info)
    }

    /// Moves those whose names are not `kept` to a file of their own.
    pub fn split_off(&mut self, kept: &HashSet<String>) -> Self {
        let (own, others): (Vec<_>, _) =
            self.0.by_ref().partition(|it| kept.contains(&it.info.name));
        self.0 = own.into_iter();
        Self(others.into_iter())
    }

    pub fn write(&mut self, path: &Path) -> io::Result<()> {
        let infos: Vec<_> = self.infos().cloned().collect();
        write_safetensors(path, &infos, |index| {
            let next = self.0.next().filter(|next| next.info == infos[index]);
            Ok((next.expect("they are written in order").fetch)().expect("the leader writes"))
        })
    }

    /// Takes part in fetching what has not been written here.
    pub fn finish(self) {
        self.0.filter(|tensor| tensor.is_shared).for_each(|tensor| drop((tensor.fetch)()));
    }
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
