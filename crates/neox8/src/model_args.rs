//! What `eval`, `generate` and `export` share: naming a model, and where and how it runs.

use std::path::Path;

use burn::tensor::Device;
use clap::{Args, ValueEnum};
use neox_config::{Base, expand_home};
use neox_hf::Dtype;
use neox_model::GptNeox;
use neox_train::{DeviceChoice, Pretrained};

use crate::args::DEVICES;
use crate::output::{Failure, note};

pub const MODEL: &str = "A run folder, one checkpoint, a Hugging Face folder or a hub name";

#[derive(Args)]
pub struct Version {
    /// The branch, tag or commit of a model on the hub [default: main].
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    /// The checkpoint of a run folder [default: the newest].
    #[arg(long, value_name = "N")]
    pub step: Option<u64>,
}

impl Version {
    pub fn open(self, name: String) -> Result<Pretrained, Failure> {
        let name = expand_home(Path::new(&name))
            .map_err(|cause| Failure::BadInput(format!("{name}: {cause}")))?
            .to_string_lossy()
            .into_owned();
        let model = Pretrained::open(&Base { name, revision: self.revision, step: self.step })?;
        model.notes().iter().for_each(note);
        Ok(model)
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Precision {
    #[value(alias = "float32")]
    Fp32,
    #[value(alias = "float16")]
    Fp16,
    #[value(alias = "bfloat16")]
    Bf16,
}

impl From<Precision> for Dtype {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::Fp32 => Self::F32,
            Precision::Fp16 => Self::F16,
            Precision::Bf16 => Self::BF16,
        }
    }
}

#[derive(Args)]
pub struct Placement {
    /// The type of weights and activations [default: fp32 on the CPU; on a GPU, that of the stored
    /// weights].
    #[arg(long, value_name = "P", ignore_case = true)]
    precision: Option<Precision>,
    #[arg(long, default_value_t, help = DEVICES)]
    device: DeviceChoice,
}

impl Placement {
    /// Loads the weights, and says where they went.
    pub fn load(&self, pretrained: &Pretrained) -> Result<(GptNeox, Device), Failure> {
        let (choice, device) = self.device.open()?;
        let dtype = match self.precision {
            Some(precision) => precision.into(),
            // A CPU computes in FP32 whatever the weights are, so there the exact answer is cheap.
            None if choice == DeviceChoice::Cpu => Dtype::F32,
            None => pretrained.dtype()?,
        };
        let model = pretrained.load(dtype, &device)?;
        note(format_args!("running on {choice} in {dtype}"));
        Ok((model, device))
    }
}

impl From<neox_infer::Error> for Failure {
    fn from(error: neox_infer::Error) -> Self {
        let kind = if error.is_bad_input() { Self::BadInput } else { Self::Run };
        kind(error.to_string())
    }
}

impl From<neox_hf::Error> for Failure {
    fn from(error: neox_hf::Error) -> Self {
        let kind = if error.is_bad_input() { Self::BadInput } else { Self::Run };
        kind(error.to_string())
    }
}
