//! What a run holds for its parameters, from the layouts that the optimizer itself would choose.

use burn_lowbit::{Int8Matrix, Layout};
use neox_config::{Frozen, LINEAR_LAYERS, Model, Parallel, Positions, Run};
use neox_model::{LORA_SUFFIXES, linear_shapes};

use super::blocks::Blocks;
use crate::{Error, optimizer};

/// Blocks past this many are taken to have the formats of the last.
pub(super) const LISTED_BLOCKS: usize = 256;

/// One rank's parameters, with their state.
#[derive(Clone, Copy, Default)]
pub(super) struct State {
    pub parameters: u64,
    /// Those that are frozen too.
    pub weights: Blocks,
    /// The weights that get gradients.
    pub trained: Blocks,
    /// Of their gradients, what this replica keeps once they are summed: in their type, and in FP32.
    pub shards: [Blocks; 2],
    pub master: Blocks,
    pub moments: Blocks,
    /// The trained weights of one block.
    pub block: Blocks,
    /// All trained weights in FP32.
    pub widened: Blocks,
    /// The largest tensor of state that the last parameter has.
    pub last_part: Blocks,
}

impl State {
    pub fn new(run: &Run, vocab: usize) -> Result<Self, Error> {
        let parameters = neox_model::parameter_count(&run.model, vocab);
        // Only a setting that goes by path can tell one block from another.
        let are_alike = run.optimizer.groups.is_empty() && run.frozen.is_none();
        let listed = run.model.layers.min(if are_alike { 1 } else { LISTED_BLOCKS });
        let (model, last) =
            (Model { layers: listed, ..run.model.clone() }, format!("layers.{}.", listed - 1));
        let count =
            |path: &str| if path.starts_with(&last) { run.model.layers - listed + 1 } else { 1 };
        let settings = optimizer::config(run);
        let mut state = Self { parameters: parameters as u64, ..Self::default() };
        let mut trained = neox_model::parameter_shapes(&model, vocab);
        if let Some(frozen) = &run.frozen {
            for (name, shape) in std::mem::replace(&mut trained, adapters(&model, frozen)) {
                let layer = name.strip_suffix(".weight").filter(|path| path.starts_with("layers."));
                let bytes = match shape[..] {
                    [rows, columns] if layer.is_some_and(|path| !frozen.skip.has(path)) => {
                        Int8Matrix::bytes([rows, columns])
                    }
                    _ => shape.iter().product::<usize>() * settings.precision.dtype().size(),
                };
                state.weights += Blocks::one(bytes as f64) * count(&name);
            }
        }
        let (Parallel { replicas, parts, most_parts, .. }, splits) =
            (run.parallel, neox_model::splits(&model, vocab));
        for (path, shape) in trained {
            let (mut layout, count) =
                (settings.layout_of(&path, shape.iter().product())?, count(&path));
            if let Some(split) = splits.get(&path) {
                layout =
                    Layout { len: layout.len / parts, ..split.suit(layout, &shape, most_parts) };
            }
            let (len, size) = (layout.len, layout.dtype.size());
            let weight = Blocks::one((len * size) as f64);
            layout.len = optimizer::sharding(run)
                .shard_len(len, replicas, settings.block_size)
                .unwrap_or(len);
            for (shards, size) in state.shards.iter_mut().zip([size, size_of::<f32>()]) {
                *shards += Blocks::one((layout.len * size) as f64) * count;
            }
            let parts =
                layout.tensors().map(|(_, dtype, len)| Blocks::one((len * dtype.size()) as f64));
            let mut parts: Vec<_> = parts.collect();
            // The master copy or the corrections come first.
            let master = if layout.remainder_bytes() > 0 { parts.remove(0) } else { Blocks::NONE };
            state.weights += weight * count;
            state.trained += weight * count;
            state.master += master * count;
            state.moments += parts.iter().copied().sum::<Blocks>() * count;
            state.block += weight.when(path.starts_with(&last));
            state.widened += Blocks::one(4.0 * len as f64) * count;
            state.last_part = parts.into_iter().fold(Blocks::NONE, Blocks::or);
        }
        Ok(state)
    }

    /// All that is held between steps.
    pub fn at_rest(&self) -> Blocks {
        self.weights + self.master + self.moments
    }
}

/// The name and shape of each adapter's matrices.
fn adapters(model: &Model, frozen: &Frozen) -> Vec<(String, Vec<usize>)> {
    let mut adapters = Vec::new();
    for block in 0..model.layers {
        for (layer, [outputs, inputs]) in LINEAR_LAYERS.into_iter().zip(linear_shapes(model)) {
            let path = format!("layers.{block}.{layer}");
            let shapes =
                frozen.lora_of(&path).map(|it| [vec![it.rank, inputs], vec![outputs, it.rank]]);
            let names = LORA_SUFFIXES.map(|suffix| format!("{path}{suffix}"));
            adapters.extend(names.into_iter().zip(shapes.into_iter().flatten()));
        }
    }
    adapters
}

/// How many parameters a run's adapters have.
pub(crate) fn adapter_parameters(run: &Run) -> u64 {
    let adapters = run.frozen.iter().flat_map(|frozen| adapters(&run.model, frozen));
    adapters.map(|(_, shape)| shape.iter().product::<usize>() as u64).sum()
}

/// The bytes of the FP32 tables of positions that are no parameters.
pub(crate) fn position_tables(model: &Model) -> f64 {
    let width = match model.positions {
        Positions::None | Positions::Alibi | Positions::Learned => 0,
        Positions::Sinusoidal => model.hidden,
        Positions::Rotary { dims, .. } => dims,
    };
    4.0 * width as f64 * model.max_positions as f64
}
