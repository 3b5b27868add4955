//! Writes a LoRA adapter that peft loads.

use std::path::Path;

use neox_config::{Base, Lora, Model, Parameter};
use serde_json::json;

use super::{convert, folder};
use crate::{Dtype, Error, Result, Tensor, TensorInfo, layout};

/// The adapters of a model that [`Export`](super::Export) can write.
#[derive(Clone, Copy, Debug)]
pub struct AdapterExport<'a> {
    /// The network.
    pub model: &'a Model,
    /// Its adapters.
    pub lora: &'a Lora,
    /// The model that they were trained over.
    pub base: Option<&'a Base>,
    /// The type to write them in.
    pub dtype: Dtype,
}

impl AdapterExport<'_> {
    /// Fills the folder `to`, which must be new or empty. Files appear only once all are whole.
    ///
    /// `fetch` gives one matrix of an [adapter](Parameter::adapter), in any float type.
    pub fn write<E: From<Error>>(
        &self,
        to: &Path,
        mut fetch: impl FnMut(&Parameter) -> Result<Tensor, E>,
    ) -> Result<(), E> {
        let &Lora { rank, alpha, ref targets, .. } = self.lora;
        let exported = convert::equivalent(self.model)?;
        let [own, exported] = [self.model, &exported]
            .map(|model| model.parameters(0).filter(|it| targets.has(it)).collect::<Vec<_>>());
        let layers: Vec<_> = exported.iter().map(|it| layout::stored_name(it.layer())).collect();
        let mut infos = Vec::new();
        for (layer, matrix) in layers.iter().zip(&exported) {
            for (letter, Parameter { shape, .. }) in
                ['A', 'B'].into_iter().zip(matrix.adapter(rank))
            {
                let name = format!("base_model.model.{layer}.lora_{letter}.weight");
                infos.push(TensorInfo { name, dtype: self.dtype, shape });
            }
        }
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base.map(|base| &base.name),
            "revision": self.base.and_then(|base| base.revision.as_ref()),
            "r": rank,
            "lora_alpha": alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": layers,
            "inference_mode": true,
        });
        let texts = [("adapter_config.json", format!("{config:#}\n"))];
        folder::write(to, &texts, ("adapter_model.safetensors", &infos), |index| {
            // The second has a row for each of the weight's, and they are rearranged alike.
            let matrix = fetch(&own[index / 2].adapter(rank)[index % 2])?;
            Ok(convert::ungroup(matrix, self.model, &infos[index].shape))
        })
    }
}
