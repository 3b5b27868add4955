//! Safetensors files, written and read with one tensor on the host at a time.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use burn::tensor::{DType, TensorData};
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensorError, View};

const TYPES: [(DType, Dtype); 4] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::U8, Dtype::U8),
];

/// A tensor that stays on its device until the writer gets to it.
pub(super) struct Deferred {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub fetch: Box<dyn Fn() -> TensorData>,
}

impl View for Deferred {
    fn dtype(&self) -> Dtype {
        TYPES.iter().find(|(ours, _)| *ours == self.dtype).expect("a run holds no other type").1
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Owned((self.fetch)().as_bytes().to_vec())
    }

    fn data_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

pub(super) fn write(path: &Path, tensors: Vec<(String, Deferred)>) -> io::Result<()> {
    safetensors::serialize_to_file(tensors, None, path).map_err(|error| match error {
        SafeTensorError::IoError(error) => error,
        other => io::Error::other(other),
    })
}

/// Reads tensors by name. It maps nothing: mapped pages would count as the run's memory.
pub(super) struct Reader {
    file: File,
    header: Metadata,
    data_start: u64,
}

impl Reader {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut file = File::open(path)?;
        let mut length = [0; 8];
        file.read_exact(&mut length)?;
        let header_length = u64::from_le_bytes(length);
        let header: Metadata =
            serde_json::from_reader(io::BufReader::new((&file).take(header_length)))?;
        let data_start = header_length.saturating_add(8);
        if data_start.saturating_add(header.data_len() as u64) != file.metadata()?.len() {
            return Err(io::Error::other("its header does not match its size"));
        }
        Ok(Self { file, header, data_start })
    }

    pub fn read(&mut self, name: &str) -> io::Result<TensorData> {
        let fault = |problem| io::Error::other(format!("tensor `{name}` {problem}"));
        let info = self.header.info(name).ok_or_else(|| fault("is missing"))?;
        let (dtype, _) = TYPES
            .iter()
            .find(|(_, theirs)| *theirs == info.dtype)
            .ok_or_else(|| fault("has an unknown type"))?;
        let (start, end) = info.data_offsets;
        let mut bytes = vec![0; end - start];
        self.file.seek(SeekFrom::Start(self.data_start + start as u64))?;
        self.file.read_exact(&mut bytes)?;
        TensorData::try_from_bytes_vec(bytes, info.shape.clone(), *dtype)
            .map_err(|_| fault("does not fill its shape"))
    }
}
