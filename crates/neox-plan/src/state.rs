//! What a run holds for its parameters, in the layouts that the optimizer itself would choose.

use burn_lowbit::optim::Layout;
use burn_lowbit::parallel::suit_shards;
use burn_lowbit::{Error, Int8Matrix, Nf4Matrix};
use neox_config::{Model, Parallel, Parameter, RuleConfig, Run, Storage, Update, WeightFormat};
use neox_model::optimizer;

use crate::blocks::Blocks;

/// A deeper model is planned as one of this many blocks, each of which stands for several.
const MOST_BLOCKS: usize = 256;

/// One rank's parameters, with their state.
#[derive(Clone, Default)]
pub(crate) struct State {
    /// Those that are frozen too.
    pub weights: Blocks,
    pub master: Blocks,
    pub moments: Blocks,
    /// The largest tensor of state that the last parameter has.
    pub last_state: Blocks,
    /// The floats of a matrix that is being turned into codes, less the weights that are loaded after it.
    pub coding: Blocks,
    /// The most that one parameter's update holds beyond the gradients that earlier ones have freed.
    pub updating: Blocks,
    /// By stage.
    pub gradients: Vec<Gradients>,
    /// How many of the model's blocks each one here stands for.
    pub depth: f64,
}

/// The gradients of one stage, in the model's type and in FP32.
#[derive(Clone, Copy, Default)]
pub(crate) struct Gradients {
    pub whole: [Blocks; 2],
    /// What this replica keeps of them once they are summed.
    pub shards: [Blocks; 2],
}

impl State {
    pub fn new(run: &Run, vocab: usize) -> Result<Self, Error> {
        let model = Model { layers: run.model.layers.min(MOST_BLOCKS), ..run.model.clone() };
        let mut state = Self {
            gradients: vec![Gradients::default(); model.stages()],
            depth: run.model.layers as f64 / model.layers as f64,
            ..Self::default()
        };
        let mut trained: Vec<_> = model.parameters(vocab).collect();
        let settings = optimizer::config(run, &trained);
        if let Some(frozen) = &run.frozen {
            for parameter in std::mem::take(&mut trained) {
                let (element, shape) = (settings.precision.dtype().size(), &parameter.shape);
                let floats = parameter.elements() * element;
                let codes = match frozen.storage_of(&parameter) {
                    Storage::Int8 => Some(Int8Matrix::bytes([shape[0], shape[1]])),
                    Storage::Nf4 => Some(Nf4Matrix::bytes([shape[0], shape[1]])),
                    Storage::Float => None,
                };
                // One row of floats stands in for codes.
                let bytes = codes.map_or(floats, |codes| codes + shape[1] * element);
                let held = Blocks::one(bytes as f64).times(state.copies(parameter.stage));
                state.weights += held;
                let earlier = Blocks::one((state.coding.used - held.used).max(0.0));
                state.coding = earlier.or(Blocks::one(floats as f64).when(codes.is_some()));
                trained.extend(frozen.trained(&parameter));
            }
        }
        let Parallel { replicas, shards, most_shards, .. } = run.parallel;
        let mut freed = vec![0.0; model.stages()];
        for parameter in trained {
            let settled = settings.settings_of(&parameter.path, &parameter.shape)?;
            let mut layout = settled.layout;
            // Unless its carry is all the moments that it has, an INT8 weight is updated in FP32.
            let is_decoded = layout.weights == WeightFormat::Int8 && layout.remainder_bytes() > 0;
            let mut updating = Blocks::one(layout.len as f64 * 4.0).when(is_decoded);
            if let RuleConfig::Muon(_) = settled.rule {
                updating += orthogonalizing(&parameter, layout);
            }
            let is_apart = run.optimizer.update == Update::InBackward;
            let freed = &mut freed[if is_apart { parameter.stage } else { 0 }];
            state.updating = state.updating.or(Blocks::one((updating.used - *freed).max(0.0)));
            *freed += layout.len as f64 * layout.dtype.size() as f64;
            if let Some(split) = &parameter.split {
                let suited = suit_shards(layout, split, &parameter.shape, most_shards);
                layout = Layout { len: layout.len / shards, ..suited };
            }
            let (len, size, copies) =
                (layout.len, layout.dtype.size(), state.copies(parameter.stage));
            let own = optimizer::sharding(run).shard_len(len, replicas, settings.block_size);
            layout.len = own.filter(|_| !settled.needs_whole_matrix()).unwrap_or(len);
            let gradients = &mut state.gradients[parameter.stage];
            for (index, size) in [size, size_of::<f32>()].into_iter().enumerate() {
                gradients.whole[index] += Blocks::one(len as f64 * size as f64);
                gradients.shards[index] += Blocks::one(layout.len as f64 * size as f64);
            }
            let mut tensors = Vec::new();
            for (name, dtype, len) in layout.tensors() {
                let tensor = Blocks::one(len as f64 * dtype.size() as f64);
                match layout.is_remainder(name) {
                    true => state.master += tensor.times(copies),
                    false => tensors.push(tensor),
                }
            }
            let floats = Blocks::one(len as f64 * size as f64);
            state.coding = state.coding.or(floats.when(layout.weights == WeightFormat::Int8));
            state.weights += Blocks::one(layout.weight_bytes(len) as f64).times(copies);
            state.moments += tensors.iter().copied().sum::<Blocks>().times(copies);
            state.last_state = tensors.into_iter().fold(Blocks::NONE, Blocks::or);
        }
        Ok(state)
    }

    /// How many of the model's stages number `stage` stands for.
    pub fn copies(&self, stage: usize) -> f64 {
        if (1..self.gradients.len() - 1).contains(&stage) { self.depth } else { 1.0 }
    }

    /// The sum of what `pick` takes of each stage's gradients.
    pub fn total(&self, pick: impl Fn(&Gradients) -> Blocks) -> Blocks {
        self.gradients
            .iter()
            .enumerate()
            .map(|(stage, it)| pick(it).times(self.copies(stage)))
            .sum()
    }

    /// All trained weights in FP32.
    pub fn widened(&self) -> Blocks {
        self.total(|gradients| gradients.whole[1])
    }
}

/// Muon holds the momentum in FP32, and for the matrix that it is at, two iterates and two squares.
/// Those that are fused with it wait, and are then joined.
fn orthogonalizing(parameter: &Parameter, layout: Layout) -> Blocks {
    let (rows, columns) = (parameter.shape[0], layout.len / parameter.shape[0]);
    let runs = parameter.fused_rows.unwrap_or([rows, 0, 0]);
    let narrow = |rows: usize, columns: usize| {
        Blocks::one(rows as f64 * columns as f64 * layout.dtype.size() as f64)
    };
    let wide = Blocks::one(layout.len as f64 * 4.0);
    let (mut most, mut done) = (wide * 2, Blocks::NONE);
    for own in runs.map(|run| rows / runs.iter().sum::<usize>() * run) {
        let side = own.min(columns);
        let iterating = (narrow(own, columns) * 2 + narrow(side, side))
            .or(narrow(own, columns) + narrow(side, side) * 3);
        most = most.or(wide.when(own < rows) + done + iterating);
        done += narrow(own, columns);
    }
    most
}
