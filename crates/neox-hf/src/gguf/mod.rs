//! Writes a GGUF file that llama.cpp and Ollama load.

pub(crate) mod architecture;
mod encoding;
mod file;
mod metadata;
mod tensors;
mod tokenizer;

use std::path::Path;

use neox_config::{Model, Parameter};
use neox_data::Tokenizer;

use crate::export::convert::Exported;
use crate::export::equivalent;
use crate::layout::Piece;
use crate::{Error, Result, Tensor};
use architecture::{Architecture, Has};
use encoding::BLOCK;
pub use encoding::GgmlType;
use file::Entry;
use metadata::Metadata;
use tensors::{HEAD, POSITIONS, TABLE};

/// The layout of quantised blocks that ggml has had since 2023.
const QUANTIZATION_VERSION: u32 = 2;

/// A model to write as one file, in the architecture of llama.cpp's that computes its function.
#[derive(Clone, Copy, Debug)]
pub struct GgufExport<'a> {
    /// The network.
    pub model: &'a Model,
    /// The rows of its token table.
    pub vocab: usize,
    /// Its tokenizer.
    pub tokenizer: &'a Tokenizer,
    /// The type of the blocks' matrices. Gains and biases are always FP32.
    pub ggml_type: GgmlType,
}

/// What there is to say of a GGUF file that was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GgufSummary {
    /// llama.cpp's name for its architecture.
    pub architecture: &'static str,
    /// Each way in which the file or llama.cpp departs from what was asked for.
    pub notes: Vec<String>,
}

impl GgufExport<'_> {
    /// Writes the file `to`, which must be new. It appears only once it is whole.
    ///
    /// `fetch` gives one of the model's parameters, in any float type.
    pub fn write<E: From<Error>>(
        &self,
        to: &Path,
        mut fetch: impl FnMut(&Parameter) -> Result<Tensor, E>,
    ) -> Result<GgufSummary, E> {
        let (family, mut model) = equivalent::find(self.model)?;
        let architecture = &family.gguf;
        architecture.check(&model)?;
        model.tied_head &= architecture.head != Has::Always;

        let mut notes = Vec::new();
        let metadata = self.metadata(architecture, &model, &mut notes)?;
        let factors = tensors::rope_factors(&model);
        let pieces = |model: &_, whole: &_| tensors::pieces(architecture, model, whole);
        let mut exported = Exported::cut(self.model, self.vocab, (family, model), pieces);
        exported.adjust = tensors::adjust;
        let pieces = exported.tensors.iter().map(|(piece, _)| piece);
        let mut entries = self.entries(architecture, &exported.model, pieces, &mut notes);
        entries.extend(factors.iter().map(|(name, tensor)| Entry {
            name: (*name).to_owned(),
            shape: tensor.shape.clone(),
            ggml_type: GgmlType::F32,
        }));

        file::write(to, &metadata, &entries, |index| match &factors {
            Some((_, last)) if index == exported.tensors.len() => Ok(last.clone()),
            _ => exported.tensor(index, &mut fetch),
        })?;
        Ok(GgufSummary { architecture: architecture.name, notes })
    }

    fn metadata(
        &self,
        architecture: &Architecture,
        model: &Model,
        notes: &mut Vec<String>,
    ) -> Result<Metadata> {
        let mut metadata = Metadata::default();
        metadata.add("general.file_type", self.ggml_type.codes().1);
        metadata.add("general.quantization_version", QUANTIZATION_VERSION);
        architecture.describe(model, self.vocab, &mut metadata);
        tokenizer::describe(self.tokenizer, self.vocab, &mut metadata, notes)?;
        let (context, most) = (architecture.context(model), model.max_positions);
        if context < most {
            notes.push(format!(
                "llama.cpp has no sliding window for this family, so the file's context is one \
                 window: {context} tokens in place of {most}"
            ));
        }
        Ok(metadata)
    }

    fn entries<'a>(
        &self,
        architecture: &Architecture,
        model: &Model,
        pieces: impl Iterator<Item = &'a Piece>,
        notes: &mut Vec<String>,
    ) -> Vec<Entry> {
        let (head, mut unfit) = (if model.tied_head { TABLE } else { HEAD }, Vec::new());
        let entry = |Piece { name, shape, .. }: &'a Piece| {
            let mut ggml_type = match self.ggml_type {
                _ if shape.len() == 1 || name == POSITIONS => GgmlType::F32,
                // An error in the head reaches the logits whole.
                GgmlType::Q4_0 if name == head => GgmlType::Q8_0,
                GgmlType::Q8_0 if name == head && architecture.delicate_head => GgmlType::F16,
                asked => asked,
            };
            if ggml_type.dtype().is_none() && shape[1] % BLOCK != 0 {
                ggml_type = GgmlType::F16;
                unfit.push(name);
            }
            Entry { name: name.clone(), shape: shape.clone(), ggml_type }
        };
        let entries = pieces.map(entry).collect();
        if let Some(first) = unfit.first() {
            notes.push(format!(
                "matrices whose rows are no multiple of {BLOCK} long stay in F16: {}, such as `{first}`",
                unfit.len()
            ));
        }
        entries
    }
}
