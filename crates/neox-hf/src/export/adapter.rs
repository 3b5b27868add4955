//! Writes a LoRA adapter that peft loads.

use std::path::Path;

use neox_config::{Adapter, Base, Frozen, Model, Parameter, Projection, Role};
use neox_data::Tokenizer;
use serde_json::json;

use super::{CARD, convert, equivalent, folder};
use crate::families::Names;
use crate::{Dtype, Error, Result, Tensor, TensorInfo, layout, tokenizer};

/// The adapters of a model that [`Export`](super::Export) can write.
#[derive(Clone, Copy, Debug)]
pub struct AdapterExport<'a> {
    /// The network.
    pub model: &'a Model,
    /// Its adapters.
    pub frozen: &'a Frozen,
    /// The model that they were trained over.
    pub base: Option<&'a Base>,
    /// Set if it carries the chat template that they were trained with.
    pub tokenizer: Option<&'a Tokenizer>,
    /// The type to write them in.
    pub dtype: Dtype,
    /// Their model card, in Markdown.
    pub card: &'a str,
}

/// One of peft's adapters.
struct Target {
    /// Its layer, and that layer's rows among those of the adapter.
    layer: Projection,
    adapter: Adapter,
    /// The adapter's outputs, once its heads have the exported model's keys.
    outputs: usize,
}

impl AdapterExport<'_> {
    /// Fills the folder `to`, which must be new or empty. Files appear only once all are whole.
    ///
    /// `fetch` gives one matrix of an [adapter](Frozen::adapters), in any float type.
    ///
    /// # Panics
    /// If there are no adapters.
    pub fn write<E: From<Error>>(
        &self,
        to: &Path,
        mut fetch: impl FnMut(&Parameter) -> Result<Tensor, E>,
    ) -> Result<(), E> {
        let lora = self.frozen.lora.as_ref().expect("there are adapters");
        let (family, exported) = equivalent::find(self.model)?;
        let targets = self.targets(&family.names, &exported);
        let mut infos = Vec::new();
        for Target { layer, adapter, .. } in &targets {
            for (letter, shape) in
                [('A', adapter.a.shape.clone()), ('B', vec![layer.outputs(), lora.rank])]
            {
                let name = format!("base_model.model.{}.lora_{letter}.weight", layer.layer);
                infos.push(TensorInfo { name, dtype: self.dtype, shape });
            }
        }
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base.map(|base| &base.name),
            "revision": self.base.and_then(|base| base.revision.as_ref()),
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": family.names.is_transposed,
            "target_modules": targets.iter().map(|it| &it.layer.layer).collect::<Vec<_>>(),
            "inference_mode": true,
        });
        let mut texts =
            vec![("adapter_config.json", format!("{config:#}\n")), (CARD, self.card.to_owned())];
        if let Some(own) = self.tokenizer {
            texts.extend(tokenizer::files(own, self.model.max_positions)?);
        }
        let shards = vec![("adapter_model.safetensors".to_owned(), 0..infos.len())];
        folder::write(to, &texts, (&shards, &infos), |index| {
            let Target { layer, adapter, outputs } = &targets[index / 2];
            if index % 2 == 0 {
                return fetch(&adapter.a);
            }
            // It has a row for each of the weight's, and they are rearranged alike.
            let b = convert::ungroup(fetch(&adapter.b)?, self.model, &[*outputs, lora.rank]);
            Ok(b.rows(&layer.rows))
        })
    }

    /// An adapter over a layer that the family divides gives each part its first matrix.
    fn targets(&self, names: &Names, exported: &Model) -> Vec<Target> {
        let all_rows = |layer, outputs| Projection {
            layer,
            rows: std::iter::once(0..outputs).collect(),
            segments: vec![outputs],
        };
        let [own, exported] = [self.model, exported]
            .map(|model| model.parameters(0).filter(|it| it.role == Role::Matrix));
        let mut targets = Vec::new();
        for (own, exported) in own.zip(exported) {
            for adapter in self.frozen.adapters(&own) {
                let outputs = adapter.part.as_ref().map_or(exported.shape[0], Projection::outputs);
                let layers = match &adapter.part {
                    Some(part) => vec![all_rows(part.layer.clone(), outputs)],
                    None if exported.projections.is_empty() => {
                        vec![all_rows(layout::layer_name(names, exported.layer()), outputs)]
                    }
                    None => exported.projections.clone(),
                };
                targets.extend(layers.into_iter().map(|layer| Target {
                    layer,
                    adapter: adapter.clone(),
                    outputs,
                }));
            }
        }
        targets
    }
}
