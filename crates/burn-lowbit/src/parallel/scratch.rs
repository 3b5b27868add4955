//! A file that holds tensors for as long as the process lives.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;

use burn::tensor::DType;
use lowbit_kernels::Flat;

use crate::Error;

type Job = Box<dyn FnOnce() + Send>;

/// A file with no name, which the system removes however the process ends. Clones are handles to it.
#[derive(Clone, Debug)]
pub struct Scratch(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    folder: PathBuf,
    file: Mutex<File>,
    space: Mutex<Space>,
    /// A pass cannot fail, so this waits for whoever [checks](Scratch::check).
    failure: OnceLock<String>,
    /// The way to the thread that reads ahead.
    reader: Sender<Job>,
}

#[derive(Debug, Default)]
struct Space {
    end: u64,
    /// The offsets of the gaps, by their size. A step frees and takes the same sizes, so none are joined.
    gaps: BTreeMap<usize, Vec<u64>>,
}

impl Space {
    fn take(&mut self, bytes: usize) -> u64 {
        let gap = self.gaps.range_mut(bytes..).find_map(|(&size, at)| Some((size, at.pop()?)));
        let Some((size, offset)) = gap else {
            self.end += bytes as u64;
            return self.end - bytes as u64;
        };
        self.free(offset + bytes as u64, size - bytes);
        offset
    }

    fn free(&mut self, offset: u64, bytes: usize) {
        if bytes > 0 {
            self.gaps.entry(bytes).or_default().push(offset);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Scratch {
    /// An empty one in `folder`.
    ///
    /// # Errors
    /// If no file can be made there.
    pub fn new(folder: impl AsRef<Path>) -> Result<Self, Error> {
        let folder = folder.as_ref().to_owned();
        let (reader, jobs) = channel::<Job>();
        let serve = move || jobs.into_iter().for_each(|job| job());
        let started = thread::Builder::new().name("scratch".to_owned()).spawn(serve);
        match started.and_then(|_| tempfile::tempfile_in(&folder)) {
            Ok(file) => {
                let (file, (space, failure)) = (Mutex::new(file), Default::default());
                Ok(Self(Arc::new(Shared { folder, file, space, failure, reader })))
            }
            Err(error) => Err(Error::File { path: folder, problem: error.to_string() }),
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        self.0.failure.get().map_or(Ok(()), |cause| {
            let problem = format!("the file of offloaded tensors has failed: {cause}");
            Err(Error::File { path: self.0.folder.clone(), problem })
        })
    }

    pub(super) fn store(&self, tensor: Flat) -> Stored {
        let (len, dtype) = (tensor.num_elements(), tensor.dtype());
        let offset = lock(&self.0.space).take(len * dtype.size());
        tensor.read(|bytes| self.at(offset, |file| file.write_all(bytes)));
        Stored { scratch: self.clone(), offset, len, dtype }
    }

    /// Whether `work` has succeeded, and all before it.
    fn at(&self, offset: u64, work: impl FnOnce(&mut File) -> io::Result<()>) -> bool {
        let mut file = lock(&self.0.file);
        if let Err(error) = file.seek(SeekFrom::Start(offset)).and_then(|_| work(&mut file)) {
            self.0.failure.get_or_init(|| error.to_string());
        }
        self.0.failure.get().is_none()
    }
}

/// A tensor in such a file, whose room is free again once this is dropped.
#[derive(Debug)]
pub(super) struct Stored {
    scratch: Scratch,
    offset: u64,
    len: usize,
    dtype: DType,
}

impl Stored {
    /// A copy on the host. After a failure all its bits are set, which is NaN in every float type.
    pub fn read(&self) -> Flat {
        Flat::filled(self.len, self.dtype, |bytes| {
            if !self.scratch.at(self.offset, |file| file.read_exact(bytes)) {
                bytes.fill(u8::MAX);
            }
        })
    }

    /// Starts that in another thread.
    pub fn read_ahead(self: Arc<Self>) -> impl FnOnce() -> Flat {
        let ((sender, receiver), scratch) = (channel(), self.scratch.clone());
        let job = move || drop(sender.send(self.read()));
        scratch.0.reader.send(Box::new(job)).expect("the thread lives as long as the file");
        move || receiver.recv().expect("the thread does every job")
    }
}

impl Drop for Stored {
    fn drop(&mut self) {
        lock(&self.scratch.0.space).free(self.offset, self.len * self.dtype.size());
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::{Device, Tensor};

    use super::*;

    fn filled(len: usize, value: f32) -> Flat {
        Tensor::<1>::full([len], value, &Device::flex()).into()
    }

    #[test]
    fn freed_room_is_used_again_and_overwrites_nothing() {
        let scratch = Scratch::new(std::env::temp_dir()).unwrap();
        let [first, second] = [1.0, 2.0].map(|value| scratch.store(filled(100, value)));
        drop(first);
        let [third, fourth] = [3.0, 4.0].map(|value| scratch.store(filled(50, value)));
        assert_eq!(lock(&scratch.0.space).end, 800);
        for (stored, len, value) in [(second, 100, 2.0), (third, 50, 3.0), (fourth, 50, 4.0)] {
            assert_eq!(Arc::new(stored).read_ahead()().to_data(), filled(len, value).to_data());
        }
    }

    #[test]
    fn a_failed_read_gives_nans_and_is_not_forgotten() {
        let scratch = Scratch::new(std::env::temp_dir()).unwrap();
        let stored = scratch.store(filled(100, 1.0));
        assert_eq!(scratch.check(), Ok(()));
        lock(&scratch.0.file).set_len(8).unwrap();
        assert!(stored.read().to_data().iter::<f32>().all(f32::is_nan));
        drop(scratch.store(filled(100, 1.0)));
        assert!(scratch.check().unwrap_err().to_string().contains("offloaded tensors has failed"));
    }
}
