//! Writes a LoRA adapter that peft loads.

use std::path::Path;

use neox_config::{Base, Lora, Model};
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
    /// `fetch` is given a layer's path, 0 for its `[rank, inputs]` matrix or 1 for its
    /// `[outputs, rank]` one, and that shape.
    pub fn write<E: From<Error>>(
        &self,
        to: &Path,
        mut fetch: impl FnMut(&str, usize, &[usize]) -> Result<Tensor, E>,
    ) -> Result<(), E> {
        let &Lora { rank, alpha, ref targets, .. } = self.lora;
        let (mut layers, mut infos) = (Vec::new(), Vec::new());
        for (name, shape) in layout::tensors(&convert::equivalent(self.model)?, 0) {
            let path = name.strip_suffix(".weight").filter(|it| it.starts_with("layers."));
            let (Some(path), &[outputs, inputs]) = (path.filter(|it| targets.has(it)), &shape[..])
            else {
                continue;
            };
            let stored = layout::stored_name(path);
            for (letter, shape) in [('A', vec![rank, inputs]), ('B', vec![outputs, rank])] {
                let name = format!("base_model.model.{stored}.lora_{letter}.weight");
                infos.push(TensorInfo { name, dtype: self.dtype, shape });
            }
            layers.push(path.to_owned());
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
            "target_modules": layers.iter().map(|path| layout::stored_name(path)).collect::<Vec<_>>(),
            "inference_mode": true,
        });
        let texts = [("adapter_config.json", format!("{config:#}\n"))];
        folder::write(to, &texts, ("adapter_model.safetensors", &infos), |index| {
            let (path, shape) = (&layers[index / 2], &infos[index].shape);
            if index % 2 == 0 {
                return fetch(path, 0, shape);
            }
            // The second has a row for each of the weight's, and they are rearranged alike.
            let rows = &mut |_: &str, shape: &[usize]| fetch(path, 1, shape);
            convert::tensor(self.model, &format!("{path}.weight"), shape, rows)
        })
    }
}
