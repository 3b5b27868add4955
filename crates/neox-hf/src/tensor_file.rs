//! Safetensors files, written and read with one tensor in memory at a time.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use safetensors::tensor::{self as format, Metadata};

use crate::{Dtype, Tensor};

/// The header's length comes first, in this many bytes. The data is aligned to as many.
const PREFIX_LEN: usize = size_of::<u64>();
/// The format's own limit.
const MAX_HEADER_LEN: u64 = 100_000_000;

fn stored_as(dtype: Dtype) -> format::Dtype {
    match dtype {
        Dtype::F32 => format::Dtype::F32,
        Dtype::F16 => format::Dtype::F16,
        Dtype::BF16 => format::Dtype::BF16,
        Dtype::U8 => format::Dtype::U8,
        Dtype::I8 => format::Dtype::I8,
    }
}

/// A tensor that is yet to be written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    /// Its name in the file.
    pub name: String,
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its extents, outermost first.
    pub shape: Vec<usize>,
}

impl TensorInfo {
    pub(crate) fn byte_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

/// Writes a new safetensors file, and waits for the disk. `fetch` is asked once for the bytes of
/// each of `tensors`, by index.
///
/// The library's own writer cannot be used: its source of bytes is not allowed to fail.
pub fn write_safetensors<B: AsRef<[u8]>, E: From<io::Error>>(
    path: &Path,
    tensors: &[TensorInfo],
    mut fetch: impl FnMut(usize) -> Result<B, E>,
) -> Result<(), E> {
    // With the widest types first, every tensor is aligned for readers that map the file.
    let mut order: Vec<_> = tensors.iter().enumerate().collect();
    order.sort_by_key(|(_, tensor)| Reverse(tensor.dtype.size()));

    let header = header(order.iter().map(|&(_, tensor)| tensor))?;
    let mut file = BufWriter::new(File::create_new(path)?);
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    for (index, tensor) in order {
        let bytes = fetch(index)?;
        if bytes.as_ref().len() != tensor.byte_len() {
            return Err(fault(&tensor.name, "does not fill its shape").into());
        }
        file.write_all(bytes.as_ref())?;
    }
    file.flush()?;
    Ok(file.get_ref().sync_all()?)
}

fn header<'a>(tensors: impl Iterator<Item = &'a TensorInfo>) -> io::Result<Vec<u8>> {
    let mut end = 0;
    let entries = tensors.map(|tensor| {
        let data_offsets = (end, end + tensor.byte_len());
        end = data_offsets.1;
        let (dtype, shape) = (stored_as(tensor.dtype), tensor.shape.clone());
        (tensor.name.clone(), format::TensorInfo { dtype, shape, data_offsets })
    });
    // transformers 4 refuses a file that does not say whose layout it has.
    let notes = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let metadata = Metadata::new(Some(notes), entries.collect()).map_err(io::Error::other)?;
    let mut header = serde_json::to_vec(&metadata)?;
    header.resize(header.len().next_multiple_of(PREFIX_LEN), b' ');
    Ok(header)
}

/// An open safetensors file. It maps nothing: mapped pages would count as the run's memory.
#[derive(Debug)]
pub struct Safetensors {
    file: Mutex<File>,
    pub(crate) header: Metadata,
    data_start: u64,
}

impl Safetensors {
    /// Reads the header, and checks it against the size of the file.
    pub fn open(path: &Path) -> io::Result<Self> {
        let damaged = |problem: String| io::Error::new(io::ErrorKind::InvalidData, problem);
        let mut file = File::open(path)?;
        let size = file.metadata()?.len();
        let mut prefix = [0; PREFIX_LEN];
        if size >= PREFIX_LEN as u64 {
            file.read_exact(&mut prefix)?;
        }
        let header_len = u64::from_le_bytes(prefix);
        if !(1..=MAX_HEADER_LEN).contains(&header_len) {
            return Err(damaged("this is not a safetensors file".into()));
        }
        let header: Metadata = serde_json::from_reader(BufReader::new((&file).take(header_len)))
            .map_err(|error| damaged(format!("its header is damaged: {error}")))?;
        let data_start = header_len + PREFIX_LEN as u64;
        let described = data_start.saturating_add(header.data_len() as u64);
        if described != size {
            let problem = format!("its header describes {described} bytes, but it has {size}");
            return Err(damaged(problem));
        }
        Ok(Self { file: Mutex::new(file), header, data_start })
    }

    /// The names of its tensors, in the order of the file.
    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    /// The type of a tensor, if the file has it and it is one of [`Dtype`]'s.
    pub fn dtype(&self, name: &str) -> Option<Dtype> {
        let stored = self.header.info(name)?.dtype;
        let known = [Dtype::F32, Dtype::F16, Dtype::BF16, Dtype::U8, Dtype::I8];
        known.into_iter().find(|&dtype| stored_as(dtype) == stored)
    }

    /// Reads one tensor from the disk.
    pub fn read(&self, name: &str) -> io::Result<Tensor> {
        let info = self.header.info(name).ok_or_else(|| fault(name, "is missing"))?;
        let dtype = self.dtype(name).ok_or_else(|| fault(name, "has an unknown type"))?;
        let (start, end) = info.data_offsets;
        let mut bytes = vec![0; end - start];
        // Every read seeks first, so one that panicked has spoilt nothing.
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.data_start + start as u64))?;
        file.read_exact(&mut bytes)?;
        Ok(Tensor { dtype, shape: info.shape.clone(), bytes })
    }
}

fn fault(name: &str, problem: &str) -> io::Error {
    io::Error::other(format!("tensor `{name}` {problem}"))
}
