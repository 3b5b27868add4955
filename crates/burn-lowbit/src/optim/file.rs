//! An optimizer's state as one burnpack file.

use std::collections::HashMap;
use std::path::Path;

use burn::tensor::TensorData;
use burn_pack::{Reader, Writer};

use super::saved::HEADER;
use super::{Header, Lowbit};
use crate::Error;

fn file_error(path: &Path, problem: impl ToString) -> Error {
    Error::File { path: path.to_owned(), problem: problem.to_string() }
}

impl Lowbit {
    /// Writes the state, keyed by parameter path, to a file in Burn's burnpack format. A file that
    /// is there already is replaced only once the new one is whole. Save the module beside it.
    ///
    /// Where ranks divide the state, all must call this, and each writes the whole of it. For one to
    /// write alone, see [`whole_state`](Self::whole_state).
    ///
    /// ```
    /// # use burn::module::Module;
    /// # use burn::{nn::LinearConfig, tensor::Device};
    /// # use burn_lowbit::{AdamWConfig, LowbitConfig};
    /// # let folder = tempfile::tempdir()?;
    /// # let folder = folder.path();
    /// # let new_model = || LinearConfig::new(64, 64).init(&Device::flex().autodiff());
    /// let config = LowbitConfig::new(AdamWConfig::new());
    /// let (model, optimizer) = config.init(new_model())?;
    /// model.clone().save_file(folder.join("model.bpk"))?;
    /// optimizer.save(folder.join("optimizer.bpk"))?;
    ///
    /// // Later, on any backend:
    /// let (model, optimizer) = config.init(new_model().try_load_file(folder.join("model.bpk"))?)?;
    /// let optimizer = optimizer.load(folder.join("optimizer.bpk"))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        // Deferred, so that the host holds a copy of one tensor at a time.
        let tensors = self.whole_state().map(|tensor| {
            let (name, dtype, len) = (tensor.name.clone(), tensor.dtype(), tensor.num_elements());
            let bytes = move || Ok(tensor.gather().into_bytes());
            burn_pack::Tensor::deferred(name, dtype, [len], None, len * dtype.size(), bytes)
        });
        Writer::new(tensors.collect())
            .with_metadata(HEADER, &self.header().to_json())
            .auto_extension(false)
            .write_to_file(&path)
            .map_err(|error| file_error(path.as_ref(), error))
    }

    /// Takes on the state that [`save`](Self::save) wrote, as [`restore`](Self::restore) does.
    ///
    /// # Errors
    /// If the file cannot be read, or its state does not fit.
    pub fn load(self, path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let reader = Reader::from_file_exact(path).map_err(|error| file_error(path, error))?;
        let header = reader.metadata().get(HEADER);
        let header = header.ok_or_else(|| file_error(path, "it is not a burn-lowbit optimizer"))?;
        let header = Header::from_json(header.as_bytes())?;
        let tensors = reader.into_tensors().map_err(|error| file_error(path, error))?;
        let mut tensors: HashMap<_, _> =
            tensors.into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect();

        let mut fault = None;
        let fetch = |name: &str| {
            let parts = tensors.remove(name)?.into_parts();
            let (_, dtype, shape, _, bytes) = parts.map_err(|error| fault = Some(error)).ok()?;
            Some(TensorData::from_bytes(bytes, shape, dtype))
        };
        self.restore(&header, fetch).map_err(|error| fault.map_or(error, |e| file_error(path, e)))
    }
}
