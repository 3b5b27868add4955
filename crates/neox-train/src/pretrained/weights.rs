//! Reading a model's weights, one tensor at a time.

use std::cell::OnceCell;
use std::path::Path;

use burn::module::Param;
use burn::tensor::{DType, Device, TensorData};
use burn_lowbit::{Int8Matrix, Lora};
use lowbit_kernels::MAX_INT8_DEPTH;
use neox_config::{Frozen, LINEAR_LAYERS, Model};
use neox_hf::{Dtype, Tensor};
use neox_model::{GptNeox, LORA_SUFFIXES, RandomKey, SCALES_SUFFIX, linear_shapes};

use super::{Pretrained, Source};
use crate::checkpoint::tensors::{self, to_burn};
use crate::team::Team;
use crate::{DeviceChoice, Error, memory};

/// Whether a model in `dtype` runs on `device`.
pub fn computes_in(device: &Device, dtype: Dtype) -> bool {
    tensors::precision(dtype).is_some_and(|precision| precision.runs_on(device))
}

impl Pretrained {
    /// The type that the weights are stored in; for a checkpoint, the precision of its run.
    pub fn dtype(&self) -> Result<Dtype, Error> {
        match &self.source {
            Source::Checkpoint(checkpoint, weights) => {
                let dtype = once(weights, || checkpoint.weights())?.dtype("embed_in.weight");
                dtype.ok_or_else(|| Error::model(&checkpoint.folder, "it has no token table"))
            }
            Source::Hf(model, weights) => Ok(once(weights, || Ok(model.weights()?))?.dtype()),
        }
    }

    /// Reads one parameter as it is stored, by its name in [`GptNeox`]. The linear layers of a LoRA
    /// run come in FP32, with their adapters merged in.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, Error> {
        let stored = self.stored(name, shape)?;
        let Some((frozen, path)) = self.frozen().zip(linear_layer(name)) else {
            return Ok(stored);
        };
        let device = Device::flex();
        let part = |suffix: &str, shape: &[usize]| {
            self.stored(&format!("{path}{suffix}"), shape).map(|it| to_burn(it.cast(Dtype::F32)))
        };
        let mut weight = if stored.dtype == Dtype::I8 {
            let scales = burn::Tensor::from_data(part(SCALES_SUFFIX, &shape[..1])?, &device);
            let codes = to_burn(stored);
            Int8Matrix::from_codes(codes.as_slice().expect("it is I8"), scales)
                .dequantize(DType::F32)
        } else {
            burn::Tensor::from_data(to_burn(stored.cast(Dtype::F32)), &device)
        };
        if let Some(lora) = frozen.lora_of(path) {
            let a = Param::from_data(part(LORA_SUFFIXES[0], &[lora.rank, shape[1]])?, &device);
            let b = Param::from_data(part(LORA_SUFFIXES[1], &[shape[0], lora.rank])?, &device);
            weight = Lora::new(a, b, lora.alpha).merged_into(weight);
        }
        let bytes = weight.into_data().as_bytes().to_vec();
        Ok(Tensor { dtype: Dtype::F32, shape: shape.to_vec(), bytes })
    }

    fn stored(&self, name: &str, shape: &[usize]) -> Result<Tensor, Error> {
        let tensor = match &self.source {
            Source::Checkpoint(checkpoint, weights) => once(weights, || checkpoint.weights())?
                .read(name)
                .map_err(|error| Error::model(&checkpoint.folder, error))?,
            Source::Hf(model, weights) => once(weights, || Ok(model.weights()?))?.read(name)?,
        };
        let has_codes =
            self.frozen().zip(linear_layer(name)).is_some_and(|(it, path)| !it.skip.has(path));
        let fits = if has_codes { tensor.dtype == Dtype::I8 } else { tensor.dtype.is_float() };
        if tensor.shape != shape || !fits {
            let (Tensor { dtype, shape: found, .. }, kind) =
                (tensor, if has_codes { "int8" } else { "floats" });
            return Err(self.refuse(format!(
                "tensor `{name}` is {dtype} {found:?}, and not {kind} {shape:?}"
            )));
        }
        Ok(tensor)
    }

    /// The model in `dtype` on `device`.
    pub fn load(&self, dtype: Dtype, device: &Device) -> Result<GptNeox, Error> {
        self.check_device(dtype, dtype.size(), device)?;
        self.load_as(self.model(), dtype, &Team::alone(), device)
    }

    /// The same with the blocks' linear layers frozen in INT8, as `frozen` says.
    ///
    /// Of a LoRA run it takes only the threshold from there. Its codes and adapters are loaded as
    /// they are: merging them and quantising again would round most of the training away.
    pub fn load_int8(
        &self,
        frozen: &Frozen,
        dtype: Dtype,
        device: &Device,
    ) -> Result<GptNeox, Error> {
        self.check_device(dtype, 1, device)?;
        let mut settings = self.frozen().unwrap_or(frozen).clone();
        settings.outlier_threshold = frozen.outlier_threshold;
        self.load_frozen(self.model(), &settings, None, dtype, device)
    }

    /// A line for the user, if it gets tiled attention on a GPU.
    pub fn attention_note(
        &self,
        choice: DeviceChoice,
        device: &Device,
        dtype: Dtype,
    ) -> Option<String> {
        let Model { hidden, heads, .. } = self.model();
        choice.attention_note(device, tensors::precision(dtype)?.dtype(), hidden / heads)
    }

    fn check_device(&self, dtype: Dtype, element: usize, device: &Device) -> Result<(), Error> {
        if !computes_in(device, dtype) {
            return Err(self.refuse(format!("this device cannot compute in {dtype}")));
        }
        memory::check_model_fits(self.model(), self.vocab(), element, *device == Device::flex())
            .map_err(|problem| self.refuse(problem))
    }

    /// `model` may differ from its own only in what the weights do not depend on.
    pub(crate) fn load_as(
        &self,
        model: &Model,
        dtype: Dtype,
        team: &Team,
        device: &Device,
    ) -> Result<GptNeox, Error> {
        GptNeox::load_part(model, self.vocab(), &team.parts, device, |name, shape| {
            Ok(to_burn(self.tensor(name, shape)?.cast(dtype)))
        })
    }

    /// With `fresh`, any adapters that it has are merged in, and new ones drawn.
    pub(crate) fn load_frozen(
        &self,
        model: &Model,
        frozen: &Frozen,
        fresh: Option<RandomKey>,
        dtype: Dtype,
        device: &Device,
    ) -> Result<GptNeox, Error> {
        if linear_shapes(model).iter().any(|&[_, inputs]| inputs > MAX_INT8_DEPTH) {
            return Err(self.refuse(format!("an INT8 layer takes at most {MAX_INT8_DEPTH} inputs")));
        }
        let fetch = |name: &str, shape: &[usize]| -> Result<TensorData, Error> {
            let tensor =
                if fresh.is_some() { self.tensor(name, shape) } else { self.stored(name, shape) }?;
            Ok(to_burn(match tensor.dtype {
                Dtype::I8 => tensor,
                _ if name.ends_with(SCALES_SUFFIX) => tensor.cast(Dtype::F32),
                _ => tensor.cast(dtype),
            }))
        };
        GptNeox::load_frozen(model, self.vocab(), frozen, fresh, device, fetch)
    }

    fn refuse(&self, problem: String) -> Error {
        Error::model(Path::new(&self.name), problem)
    }
}

/// The path of the linear layer whose weight has this name, if it is one's.
fn linear_layer(name: &str) -> Option<&str> {
    name.strip_suffix(".weight").filter(|path| LINEAR_LAYERS.iter().any(|it| path.ends_with(it)))
}

fn once<T>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T, Error>) -> Result<&T, Error> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}
