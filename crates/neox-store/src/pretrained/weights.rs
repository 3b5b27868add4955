//! Reading a model's weights, one tensor at a time.

use std::cell::OnceCell;
use std::path::Path;

use burn::module::Param;
use burn::tensor::{DType, Device, TensorData};
use lowbit_kernels::MAX_INT8_DEPTH;
use neox_config::{Parameter, Role, Storage};
use neox_device::{DeviceChoice, check_model_fits};
use neox_hf::{Dtype, Tensor};
use neox_model::{GptNeox, GptNeoxConfig, Initializer, RandomKey, adapters, stored_codes};

use super::{Pretrained, Source};
use crate::Error;
use crate::checkpoint::tensors::{self, to_burn};

/// Whether a model in `dtype` runs on `device`.
pub fn computes_in(device: &Device, dtype: Dtype) -> bool {
    tensors::precision(dtype).is_some_and(|precision| precision.runs_on(device))
}

impl Pretrained {
    /// The type that the weights are stored in; for a checkpoint, the precision of its run.
    pub fn dtype(&self) -> Result<Dtype, Error> {
        match &self.source {
            Source::Checkpoint(checkpoint, _) => Ok(match checkpoint.description() {
                description if description.is_fp16() => Dtype::F16,
                description if description.is_bf16() => Dtype::BF16,
                _ => Dtype::F32,
            }),
            Source::Hf(model, weights) => Ok(once(weights, || Ok(model.weights()?))?.dtype()),
        }
    }

    /// Whether its activations may be more than FP16 holds, because it was trained in BF16.
    pub fn may_overflow_fp16(&self) -> Result<bool, Error> {
        Ok(match &self.source {
            Source::Checkpoint(checkpoint, _) => {
                checkpoint.description().is_bf16()
                    || checkpoint.description().base_may_overflow_fp16
            }
            // A model on the hub is taken at its config's word, so that a plan needs no weights.
            Source::Hf(model, _) => {
                let is_undeclared = model.declared_dtype().is_none() && model.has_local_weights();
                model.may_overflow_fp16() || is_undeclared && self.dtype()? == Dtype::BF16
            }
        })
    }

    /// Reads one parameter that is to become a `dtype`, in any float type. The matrices of a LoRA run
    /// have their adapters merged in.
    pub fn tensor(&self, parameter: &Parameter, dtype: Dtype) -> Result<Tensor, Error> {
        let stored = self.stored(parameter)?;
        let frozen = self.frozen().filter(|_| parameter.role == Role::Matrix);
        let (has_codes, device) = (!stored.dtype.is_float(), Device::flex());
        if frozen.is_none() && !has_codes {
            return Ok(stored);
        }
        let floats = |it: &Parameter| self.stored(it).map(|it| to_burn(it.cast(Dtype::F32)));
        let weight = self.decoded(parameter, stored, DType::F32)?;
        let fetch = |it: &Parameter| floats(it).map(|it| Param::from_data(it, &device));
        let (whole, split) =
            frozen.map_or(Ok((None, None)), |it| adapters(it, parameter, None, fetch))?;
        let weight = whole.iter().fold(weight, |weight, lora| lora.merged_into(weight));
        let weight = split.iter().fold(weight, |weight, lora| lora.merged_into(weight));
        let merged = from_burn(weight);
        if has_codes || whole.is_none() && split.is_none() {
            return Ok(merged);
        }
        // Its floats lay on a 16-bit grid, and rounding to the nearest would put most of them back: that
        // took a fifth of a short fine-tune's gain from SmolLM2.
        let key =
            parameter.path.bytes().fold(RandomKey::new(0), |key, byte| key.child(byte.into()));
        Ok(merged.cast_unbiased(dtype, |place| (key.bits(place) >> 40) as f32 / (1 << 24) as f32))
    }

    /// The values of a matrix that has been read, on the host. Codes are decoded to `dtype`, and floats
    /// widened to FP32.
    fn decoded(
        &self,
        matrix: &Parameter,
        stored: Tensor,
        dtype: DType,
    ) -> Result<burn::Tensor<2>, Error> {
        let (data, device) = (cast(matrix, stored, Dtype::F32), Device::flex());
        let fetch = |it: &Parameter| self.stored(it).map(|tensor| cast(it, tensor, Dtype::F32));
        Ok(match stored_codes(matrix, &data, &device, fetch)? {
            Some(codes) => codes.dequantize(dtype),
            None => burn::Tensor::from_data(data, &device),
        })
    }

    fn storage_of(&self, parameter: &Parameter) -> Storage {
        match &self.source {
            Source::Checkpoint(it, _) if it.trains_in_int8(&parameter.path) => Storage::Int8,
            _ => self.frozen().map_or(Storage::Float, |frozen| frozen.storage_of(parameter)),
        }
    }

    fn stored(
        &self,
        parameter @ Parameter { path: name, shape, .. }: &Parameter,
    ) -> Result<Tensor, Error> {
        let tensor = match &self.source {
            Source::Checkpoint(checkpoint, weights) => {
                once(weights, || checkpoint.weights().map(Box::new))?
                    .read(name)
                    .map_err(|error| Error::model(&checkpoint.folder, error))?
            }
            Source::Hf(model, weights) => once(weights, || Ok(model.weights()?))?.read(name)?,
        };
        let (codes, shape) = match self.storage_of(parameter) {
            Storage::Int8 => (Some(Dtype::I8), shape.clone()),
            Storage::Nf4 => (Some(Dtype::U8), vec![parameter.elements().div_ceil(2)]),
            Storage::Float => {
                ((parameter.role == Role::ScaleCodes).then_some(Dtype::U8), shape.clone())
            }
        };
        if tensor.shape != shape || codes.map_or(!tensor.dtype.is_float(), |it| it != tensor.dtype)
        {
            let Tensor { dtype, shape: found, .. } = tensor;
            let kind = codes.map_or("floats".to_owned(), |dtype| dtype.to_string());
            return Err(self.refuse(format!(
                "tensor `{name}` is {dtype} {found:?}, and not {kind} {shape:?}"
            )));
        }
        Ok(tensor)
    }

    /// The model in `dtype` on `device`. The shape in `config` may differ from its own only in what the
    /// weights do not depend on.
    ///
    /// A LoRA run that stays frozen keeps its codes and adapters as they are: merging them and
    /// quantising again would round most of the training away. With a key for `new_adapters`, they are
    /// merged all the same, and new ones are drawn.
    pub fn load(
        &self,
        config: &GptNeoxConfig,
        new_adapters: Option<RandomKey>,
        dtype: Dtype,
        device: &Device,
    ) -> Result<GptNeox, Error> {
        let is_too_wide = |matrix: Parameter| matrix.shape[1] > MAX_INT8_DEPTH;
        let is_int8 = config.frozen.is_some_and(|frozen| frozen.base.is_int8());
        if is_int8 && config.model.matrices(0).any(is_too_wide) {
            return Err(self.refuse(format!("an INT8 layer takes at most {MAX_INT8_DEPTH} inputs")));
        }
        let merges = self.frozen().is_some() && (new_adapters.is_some() || config.frozen.is_none());
        let mut initializer = new_adapters.map(Initializer::new);
        let config = GptNeoxConfig { dtype: tensors::burn_type(dtype), ..config.clone() };
        config.load(device, |parameter| {
            let wanted = match config.frozen {
                Some(frozen) => frozen.storage_of(parameter),
                None if config.trained_in_int8.contains(&parameter.path) => Storage::Int8,
                None => Storage::Float,
            };
            let tensor = match (&mut initializer, self.storage_of(parameter)) {
                (Some(it), _) if parameter.role == Role::Adapter => {
                    return Ok(it.draw(parameter, DType::F32));
                }
                _ if merges && parameter.role == Role::Matrix => self.tensor(parameter, dtype)?,
                // Quantising again would add error, and a saved carry is reckoned from these very codes.
                (_, own) if own == wanted || own == Storage::Float => self.stored(parameter)?,
                _ => {
                    let floats = self.decoded(parameter, self.stored(parameter)?, config.dtype)?;
                    return Ok(floats.into_data());
                }
            };
            Ok(cast(parameter, tensor, dtype))
        })
    }

    /// A line for the user, if it gets tiled attention on a GPU.
    pub fn attention_note(
        &self,
        choice: DeviceChoice,
        device: &Device,
        dtype: Dtype,
    ) -> Option<String> {
        choice.attention_note(device, tensors::precision(dtype)?.dtype(), self.model().head_size())
    }

    /// Refuses a `device` that cannot compute in `dtype`, or hold weights of `element` bytes.
    pub fn check_device(&self, dtype: Dtype, element: f64, device: &Device) -> Result<(), Error> {
        if !computes_in(device, dtype) {
            return Err(self.refuse(format!("this device cannot compute in {dtype}")));
        }
        check_model_fits(self.model(), self.vocab(), element, *device == Device::flex())
            .map_err(|problem| self.refuse(problem))
    }

    fn refuse(&self, problem: String) -> Error {
        Error::model(Path::new(&self.name), problem)
    }
}

/// Codes stay as they are, and their scales are FP32.
fn cast(parameter: &Parameter, tensor: Tensor, dtype: Dtype) -> TensorData {
    let dtype = if parameter.role == Role::Scales { Dtype::F32 } else { dtype };
    to_burn(if tensor.dtype.is_float() { tensor.cast(dtype) } else { tensor })
}

fn from_burn(floats: burn::Tensor<2>) -> Tensor {
    let shape = floats.dims().into();
    Tensor { dtype: Dtype::F32, shape, bytes: floats.into_data().as_bytes().to_vec() }
}

fn once<T>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T, Error>) -> Result<&T, Error> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}
