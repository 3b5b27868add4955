//! Between the tensors of a file and Burn's.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use burn::backend::Flex;
use burn::backend::tensor::FloatTensor;
use burn::module::{Module, Param};
use burn::tensor::{DType, TensorData};
use burn_lowbit::nn::{Coded, Weight};
use burn_lowbit::optim::{StateTensor, WholeState};
use burn_lowbit::{Int8Matrix, Nf4Matrix, Parallel, Precision, Ranks, Split};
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
    /// Whether every rank must take part in fetching it.
    is_shared: bool,
}

impl Deferred {
    /// What `read` takes of `part` of a model. Where `view` finds that on the host, it is not copied.
    fn new<M: Module + 'static>(
        info: TensorInfo,
        (part, split): (M, Option<Split>),
        parallel: &Rc<Parallel>,
        view: impl Fn(&M) -> Option<FloatTensor<Flex>> + 'static,
        read: impl Fn(M) -> TensorData + 'static,
    ) -> Self {
        let (is_shared, parallel) = (!parallel.is_at_hand(&part, split.as_ref()), parallel.clone());
        let fetch = move || match is_shared {
            true => parallel.collect(&part, split.as_ref(), &read).map(Bytes::Copied),
            false => Some(Bytes::of(view(&part), || read(part.clone()))),
        };
        Self { info, fetch: Box::new(fetch), is_shared }
    }

    /// The parameter at `path`.
    pub fn floats<const D: usize>(
        path: &str,
        param: &Param<burn::Tensor<D>>,
        parallel: &Rc<Parallel>,
    ) -> Self {
        let (own, split) = (parallel.shape_of(param), parallel.splits.get(path).cloned());
        let shape = split.iter().fold(own, |own, split| split.shard_shape(&own, 1));
        let info = TensorInfo { name: path.to_owned(), dtype: file_type(param.dtype()), shape };
        let view = |it: &Param<burn::Tensor<D>>| it.val().try_into_primitive::<Flex>().ok();
        Self::new(info, (param.valid(), split), parallel, view, |it| it.into_value().into_data())
    }

    /// The codes of `matrix`, and their scales.
    pub fn coded(matrix: &Parameter, weight: &Weight, parallel: &Rc<Parallel>) -> Vec<Self> {
        let part = |of: &Parameter, dtype, view: fn(&Weight) -> _, read: fn(Weight) -> _| {
            let info = TensorInfo { name: of.path.clone(), dtype, shape: of.shape.clone() };
            let split = of.split_among(parallel.most_shards).cloned();
            Self::new(info, (weight.valid(), split), parallel, view, read)
        };
        fn int8(weight: &Weight) -> Int8Matrix {
            weight.int8().expect("it is in INT8")
        }
        fn nf4(weight: Weight) -> Nf4Matrix {
            let Some(Coded::Nf4(codes)) = weight.codes() else { panic!("it is in NF4") };
            codes
        }
        if weight.is_int8() {
            let words = |it: &Weight| {
                let (words, columns) = (int8(it).words(), int8(it).dims()[1]);
                let is_padded = words.dims()[1] * size_of::<i32>() > columns;
                words.try_into_primitive::<Flex>().ok().filter(|_| !is_padded)
            };
            return vec![
                part(&matrix.scales(), Dtype::F32, |_| None, |it| int8(&it).scales().into_data()),
                part(matrix, Dtype::I8, words, |it| {
                    TensorData::new(int8(&it).codes(), int8(&it).dims())
                }),
            ];
        }
        let [bytes, peaks, offset] = matrix.nf4_scales();
        let packed =
            Parameter { shape: vec![matrix.elements().div_ceil(2)], split: None, ..matrix.clone() };
        vec![
            part(&peaks, Dtype::F32, |_| None, |it| nf4(it).scales().scales.into_data()),
            part(&offset, Dtype::F32, |_| None, |it| nf4(it).offset().into_data()),
            part(&bytes, Dtype::U8, |_| None, |it| nf4(it).scales().codes.into_data()),
            part(&packed, Dtype::U8, |_| None, |it| TensorData::from(&nf4(it).packed()[..])),
        ]
    }

    pub fn state(state: WholeState) -> Self {
        let (name, dtype) = (state.name.clone(), file_type(state.dtype()));
        let info = TensorInfo { name, dtype, shape: vec![state.num_elements()] };
        let is_shared = state.at_hand().is_none();
        let fetch = move || {
            let Some(tensor) = state.at_hand() else {
                return state.gather_on_first().map(Bytes::Copied);
            };
            let on_host = match tensor.clone() {
                StateTensor::Values(values) => values.try_into_primitive::<Flex>().ok(),
                StateTensor::Codes(codes) => codes.try_into_primitive::<Flex>().ok(),
                _ => None,
            };
            Some(Bytes::of(on_host, || tensor.to_data()))
        };
        Self { info, fetch: Box::new(fetch), is_shared }
    }
}

/// The tensors of one file. The leader writes it, and calls for each shared tensor by name, so the others
/// need not know what it links to, or where it fails.
pub(super) struct TensorFile(std::vec::IntoIter<Deferred>, Arc<dyn Ranks>);

impl TensorFile {
    pub fn new(mut tensors: Vec<Deferred>, ranks: &Arc<dyn Ranks>) -> Self {
        // The order in which the writer asks for them.
        tensors.sort_by_key(|tensor| Reverse(tensor.info.dtype.size()));
        Self(tensors.into_iter(), ranks.clone())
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
        Self(others.into_iter(), self.1.clone())
    }

    pub fn write(&mut self, path: &Path) -> io::Result<()> {
        let infos: Vec<_> = self.infos().cloned().collect();
        write_safetensors(path, &infos, |index| {
            let next = self.0.next().filter(|next| next.info == infos[index]);
            let Deferred { info, fetch, is_shared } = next.expect("they are written in order");
            if is_shared {
                self.1.exchange(info.name.into_bytes());
            }
            Ok(fetch().expect("the leader writes"))
        })
    }

    /// Fetches what the leader calls for of these `files`, until that has come here too.
    pub fn finish(files: [Self; 2]) {
        let ranks = files[0].1.clone();
        let tensors = files.into_iter().flat_map(|file| file.0);
        let tensors: HashMap<_, _> =
            tensors.map(|it| (it.info.name.into_bytes(), it.fetch)).collect();
        while let Some(fetch) = tensors.get(&ranks.exchange(Vec::new())[0]) {
            drop(fetch());
        }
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
