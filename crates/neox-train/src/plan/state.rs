//! What a run holds for its parameters, from the layouts that the optimizer itself would choose.

use neox_config::{Model, Positions, Run};

use super::blocks::Blocks;
use crate::{Error, optimizer};

/// Blocks past this many are taken to have the formats of the last.
const LISTED_BLOCKS: usize = 256;

/// The parameters of a model, with their state.
#[derive(Clone, Copy, Default)]
pub(super) struct State {
    pub parameters: u64,
    pub weights: Blocks,
    pub master: Blocks,
    pub moments: Blocks,
    /// The weights of one block.
    pub block: Blocks,
    /// All weights in FP32.
    pub widened: Blocks,
    /// The largest tensor of state that the last parameter has.
    pub last_part: Blocks,
}

impl State {
    pub fn new(run: &Run, vocab: usize) -> Result<Self, Error> {
        let parameters = neox_model::parameter_count(&run.model, vocab);
        // Only a group can tell one block from another.
        let listed = if run.optimizer.groups.is_empty() { 1 } else { LISTED_BLOCKS };
        let listed = listed.min(run.model.layers);
        let (model, last) =
            (Model { layers: listed, ..run.model.clone() }, format!("layers.{}.", listed - 1));
        let settings = optimizer::config(run);
        let mut state = Self { parameters: parameters as u64, ..Self::default() };
        for (path, shape) in neox_model::parameter_shapes(&model, vocab) {
            let layout = settings.layout_of(&path, shape.iter().product())?;
            let weight = Blocks::one((layout.len * layout.dtype.size()) as f64);
            let count = if path.starts_with(&last) { run.model.layers - listed + 1 } else { 1 };
            let parts =
                layout.tensors().map(|(_, dtype, len)| Blocks::one((len * dtype.size()) as f64));
            let mut parts: Vec<_> = parts.collect();
            // The master copy or the corrections come first.
            let master = if layout.remainder_bytes() > 0 { parts.remove(0) } else { Blocks::NONE };
            state.weights += weight * count;
            state.master += master * count;
            state.moments += parts.iter().copied().sum::<Blocks>() * count;
            state.block += weight.when(path.starts_with(&last));
            state.widened += Blocks::one(4.0 * layout.len as f64) * count;
            state.last_part = parts.into_iter().fold(Blocks::NONE, Blocks::or);
        }
        Ok(state)
    }

    /// All that is held between steps.
    pub fn at_rest(&self) -> Blocks {
        self.weights + self.master + self.moments
    }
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
