//! What `eval`, `generate` and `export` share: naming a model, and where and how it runs.

use std::path::Path;

use burn::tensor::Device;
use burn_lowbit::nn::Coded;
use clap::Args;
use clap::builder::{
    NonEmptyStringValueParser, PossibleValue, PossibleValuesParser, TypedValueParser,
};
use indicatif::HumanBytes;
use neox_config::{Base, Frozen, StepChoice, Storage};
use neox_device::DeviceChoice;
use neox_hf::Dtype;
use neox_model::{GptNeox, GptNeoxConfig};
use neox_store::{Needs, Pretrained, computes_in};

use crate::config_args::{STEP, expanded, non_negative};
use crate::output::{Failure, note};

pub const MODEL: &str = "A run folder, one checkpoint, a Hugging Face folder or a hub name";

#[derive(Args)]
pub struct Version {
    /// The branch, tag or commit of a model on the hub [default: main].
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    #[arg(long, value_name = "N|best|last", help = STEP)]
    pub step: Option<StepChoice>,
}

impl Version {
    pub fn open(self, name: &Path) -> Result<Pretrained, Failure> {
        let name = expanded(name)?.to_string_lossy().into_owned();
        let base = Base { name, revision: self.revision, step: self.step };
        let model = Pretrained::open(&base, Needs::Weights)?;
        model.notes().iter().for_each(note);
        Ok(model)
    }
}

/// Reads a `--precision`: FP32, FP16 or BF16 as one of the `floats`, or a command's `others` by name.
pub fn precisions<T: Copy + Send + Sync + 'static>(
    floats: [T; 3],
    others: &[(&'static str, T)],
) -> impl TypedValueParser<Value = T> + use<T> {
    let names = [("fp32", "float32"), ("fp16", "float16"), ("bf16", "bfloat16")];
    let floats =
        names.map(|(name, alias)| PossibleValue::new(name).alias(alias)).into_iter().zip(floats);
    let (names, values): (Vec<_>, Vec<_>) =
        floats.chain(others.iter().map(|&(name, value)| (PossibleValue::new(name), value))).unzip();
    PossibleValuesParser::new(names.clone()).map(move |text| {
        values[names.iter().position(|name| name.matches(&text, true)).expect("clap has found it")]
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Float(Dtype),
    Codes(Storage),
}

fn formats() -> impl TypedValueParser<Value = Format> {
    let codes = [("int8", Format::Codes(Storage::Int8)), ("nf4", Format::Codes(Storage::Nf4))];
    precisions([Dtype::F32, Dtype::F16, Dtype::BF16].map(Format::Float), &codes)
}

#[derive(Args)]
pub struct Placement {
    /// The type of weights and activations. With int8 or nf4, that is the blocks' matrices, and the rest
    /// has 16 bits, but nf4 puts the token table and the head in int8 [default: fp32 on the CPU; on a GPU, that of the stored weights].
    #[arg(long, value_name = "P", ignore_case = true, value_parser = formats())]
    precision: Option<Format>,
    /// With int8: multiply an activation as a float if it reaches this magnitude; 0 for
    /// never [default: 6, or that of a LoRA run].
    #[arg(long, value_name = "X", value_parser = non_negative)]
    outlier_threshold: Option<f64>,
    /// With int8 or nf4: leave out the layers whose path contains this, such as `layers.0.`. Repeatable.
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    int8_skip: Vec<String>,
    #[arg(long, default_value_t, help = DeviceChoice::NAMES)]
    pub device: DeviceChoice,
}

impl Placement {
    /// Loads the weights, and says where they went.
    pub fn load(&self, pretrained: &Pretrained) -> Result<(GptNeox, Device), Failure> {
        let (frozen, (choice, device)) = (self.frozen(pretrained)?, self.device.open(0)?);
        let wanted = match self.precision {
            Some(Format::Float(dtype)) => dtype,
            // Activations of a model that was trained in BF16 may not fit FP16.
            Some(Format::Codes(_)) if pretrained.may_overflow_fp16()? => Dtype::BF16,
            Some(Format::Codes(_)) => Dtype::F16,
            // A CPU computes in FP32 whatever the weights are, so there the exact answer is cheap.
            None if choice == DeviceChoice::Cpu => Dtype::F32,
            None => pretrained.dtype()?,
        };
        // FP32 holds all that a narrower type does, so it stands in for one that was not named.
        let is_named = matches!(self.precision, Some(Format::Float(_)));
        let dtype = if is_named || computes_in(&device, wanted) { wanted } else { Dtype::F32 };
        pretrained.attention_note(choice, &device, dtype).into_iter().for_each(note);
        let element = match frozen.as_ref().map(|frozen| frozen.base) {
            Some(Storage::Int8) => 1.0,
            Some(Storage::Nf4) => 0.5,
            _ => dtype.size() as f64,
        };
        pretrained.check_device(dtype, element, &device)?;
        let config = GptNeoxConfig::new(pretrained.model(), pretrained.vocab());
        let config = GptNeoxConfig { frozen: frozen.as_ref(), ..config };
        let model = pretrained.load(&config, None, dtype, &device)?;
        let Some(Frozen { base, .. }) = frozen else {
            note(format_args!("running on {choice} in {dtype}"));
            return Ok((model, device));
        };
        let (matrices, codes): (Vec<_>, Vec<_>) =
            model.coded_weights().filter_map(|(it, weight)| Some((it, weight.codes()?))).unzip();
        let bytes: usize = codes.iter().map(Coded::bytes).sum();
        let floats: usize = matrices.iter().map(|it| it.elements() * dtype.size()).sum();
        note(format_args!(
            "running on {choice} in {dtype}, with {} matrices in {}: {} in place of {}",
            matrices.len(),
            if base.is_int8() { "int8" } else { "nf4 and int8" },
            HumanBytes(bytes as u64),
            HumanBytes(floats as u64),
        ));
        choice.int8_note(&device).into_iter().filter(|_| base.is_int8()).for_each(note);
        Ok((model, device))
    }

    fn frozen(&self, pretrained: &Pretrained) -> Result<Option<Frozen>, Failure> {
        let refuse = |problem: &str| Err(Failure::BadInput(problem.to_owned()));
        let skips = !self.int8_skip.is_empty();
        if self.outlier_threshold.is_some() && self.precision != Some(Format::Codes(Storage::Int8))
        {
            return refuse("--outlier-threshold needs --precision int8");
        }
        let base = match self.precision {
            Some(Format::Codes(base)) => base,
            _ if skips => return refuse("--int8-skip needs --precision int8 or nf4"),
            _ => return Ok(None),
        };
        let mut frozen = match pretrained.frozen() {
            Some(own) if skips && own.base != Storage::Float => {
                let form = own.base.name();
                return refuse(&format!(
                    "--int8-skip: a LoRA run has its layers in {form} already"
                ));
            }
            own => own.cloned().unwrap_or_default(),
        };
        frozen.base = base;
        frozen.skip.0.extend(self.int8_skip.iter().cloned());
        if let Err(problem) = frozen.skip.check(pretrained.model()) {
            return refuse(&format!("--int8-skip: {problem}"));
        }
        if let Some(threshold) = self.outlier_threshold {
            frozen.outlier_threshold = (threshold > 0.0).then_some(threshold);
        }
        Ok(Some(frozen))
    }
}
