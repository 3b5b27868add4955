//! What a run holds for its parameters, in the layouts that the optimizer itself would choose.

use std::ops::Range;

use burn_lowbit::optim::Layout;
use burn_lowbit::parallel::suit_shards;
use burn_lowbit::{Error, Int8Matrix, LowbitConfig, Nf4Matrix, Sharding};
use neox_config::{
    Frozen, Model, Parallel, Parameter, Place, RuleConfig, Run, Storage, Update, WeightFormat,
};
use neox_model::optimizer;

use crate::blocks::Blocks;

/// A deeper model is planned as one of this many blocks, each of which stands for several.
const MOST_BLOCKS: usize = 256;

/// One rank's parameters, with their state.
#[derive(Clone, Default)]
pub(crate) struct State {
    pub stages: Vec<Stage>,
    /// The part of the first stage that a tied head has too.
    tied: Stage,
    /// The largest tensor of state that the last parameter has.
    pub last_state: Blocks,
    /// The floats of a matrix that is being turned into codes, less the weights that are loaded after it.
    pub coding: Blocks,
    /// The most that one parameter's update holds beyond the gradients that earlier ones have freed.
    pub updating: Blocks,
    /// The most of one parameter's weight, gradient and state that an update has to bring together.
    pub brought: Blocks,
    /// How many of the model's blocks each one here stands for.
    pub depth: f64,
}

/// What a rank has of one stage, wherever that waits.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stage {
    /// Those that stay in the module, frozen ones too.
    pub weights: Blocks,
    /// This replica's shards of the others, and all of those.
    pub parked: Blocks,
    pub fetched: Blocks,
    pub master: Blocks,
    pub moments: Blocks,
    /// Its gradients, in the model's type and in FP32.
    pub whole: [Blocks; 2],
    /// What this replica keeps of them once they are summed.
    pub shards: [Blocks; 2],
}

impl Stage {
    fn add(&mut self, other: Self) {
        self.weights += other.weights;
        self.parked += other.parked;
        self.fetched += other.fetched;
        self.master += other.master;
        self.moments += other.moments;
        for index in 0..2 {
            self.whole[index] += other.whole[index];
            self.shards[index] += other.shards[index];
        }
    }

    /// With only a weight of this `shape`, in elements of this `size` or in so many bytes of `codes`.
    fn of_weight(run: &Run, shape: &[usize], size: usize, codes: Option<usize>) -> Self {
        let (replicas, len) = (run.parallel.replicas, shape.iter().product::<usize>());
        // One row of floats stands in for codes.
        let (bytes, row) = match codes {
            Some(codes) => (codes as f64, (shape[1] * size) as f64),
            None => (len as f64 * size as f64, 0.0),
        };
        if !parks_weights(run) || codes.is_none() && !Sharding::is_worth_parking(shape, replicas) {
            return Self { weights: Blocks::one(bytes + row), ..Self::default() };
        }
        let own = Sharding::Weights.shard_len(len, replicas, 0).unwrap_or(len);
        let (parked, fetched) = (Blocks::one(bytes * own as f64 / len as f64), Blocks::one(bytes));
        Self { weights: Blocks::one(row), parked, fetched, ..Self::default() }
    }
}

pub(crate) fn parks_weights(run: &Run) -> bool {
    run.offload.weights != Place::Device
        || run.parallel.zero_stage == 3 && run.parallel.replicas > 1
}

/// The shape of what one of the ranks that share a stage has of `parameter`.
fn own_shape(run: &Run, parameter: &Parameter) -> Vec<usize> {
    let (split, shape) = (parameter.split_among(run.parallel.most_shards), &parameter.shape);
    split.map_or_else(|| shape.clone(), |split| split.shard_shape(shape, run.parallel.shards))
}

impl State {
    /// That of a rank which runs every stage.
    pub fn new(run: &Run, vocab: usize) -> Result<Self, Error> {
        let model = Model { layers: run.model.layers.min(MOST_BLOCKS), ..run.model.clone() };
        let mut state = Self {
            stages: vec![Stage::default(); model.stages()],
            depth: run.model.layers as f64 / model.layers as f64,
            ..Self::default()
        };
        let mut trained: Vec<_> = model.parameters(vocab).collect();
        let settings = optimizer::config(run, &trained);
        if let Some(frozen) = &run.frozen {
            for parameter in std::mem::take(&mut trained) {
                state.add_frozen(run, frozen, &parameter);
                trained.extend(frozen.trained(&parameter));
            }
        }
        let mut freed = vec![0.0; model.stages()];
        for parameter in trained {
            let is_apart = run.optimizer.update == Update::InBackward;
            let freed = &mut freed[if is_apart { parameter.stage } else { 0 }];
            state.add_trained(run, &settings, &parameter, freed)?;
        }
        Ok(state)
    }

    fn add(&mut self, run: &Run, parameter: &Parameter, held: Stage) {
        self.stages[parameter.stage].add(held);
        if run.model.tied_head && parameter.path == "embed_in.weight" {
            self.tied = held;
        }
    }

    fn add_frozen(&mut self, run: &Run, frozen: &Frozen, parameter: &Parameter) {
        let (size, shape) = (optimizer::precision(run).dtype().size(), own_shape(run, parameter));
        let codes = match frozen.storage_of(parameter) {
            Storage::Int8 => Some(Int8Matrix::bytes([shape[0], shape[1]])),
            Storage::Nf4 => Some(Nf4Matrix::bytes([shape[0], shape[1]])),
            Storage::Float => None,
        };
        let held = Stage::of_weight(run, &shape, size, codes);
        let later = held.weights.times(self.copies(parameter.stage)).used;
        let floats = Blocks::one(parameter.elements() as f64 * size as f64).when(codes.is_some());
        self.coding = Blocks::one((self.coding.used - later).max(0.0)).or(floats);
        self.add(run, parameter, held);
    }

    /// `freed` counts the bytes of the gradients that have been applied before its update.
    fn add_trained(
        &mut self,
        run: &Run,
        settings: &LowbitConfig,
        parameter: &Parameter,
        freed: &mut f64,
    ) -> Result<(), Error> {
        let Parallel { replicas, most_shards, .. } = run.parallel;
        let settled = settings.settings_of(&parameter.path, &parameter.shape)?;
        let (mut layout, shape) = (settled.layout, own_shape(run, parameter));
        let (len, size) = (shape.iter().product(), layout.dtype.size());
        let is_int8 = layout.weights == WeightFormat::Int8;
        // Unless its carry is all the moments that it has, an INT8 weight is updated in FP32.
        let mut updating =
            Blocks::one(len as f64 * 4.0).when(is_int8 && layout.remainder_bytes() > 0);
        if let RuleConfig::Muon(_) = settled.rule {
            updating += orthogonalizing(parameter, layout);
        }
        self.updating = self.updating.or(Blocks::one((updating.used - *freed).max(0.0)));
        if let Some(split) = parameter.split_among(most_shards) {
            layout = Layout { len, ..suit_shards(layout, split, &shape, most_shards) };
        }
        let is_whole = settled.needs_whole_matrix();
        let own = optimizer::sharding(run).shard_len(len, replicas, settings.block_size);
        let own = own.filter(|_| !is_whole || parks_weights(run)).unwrap_or(len);
        *freed += if parks_weights(run) { own } else { len } as f64 * size as f64;
        // State that an update takes whole is divided afterwards.
        let share = if is_whole { own as f64 / len as f64 } else { 1.0 };
        layout.len = if is_whole { len } else { own };

        let codes = is_int8.then(|| Int8Matrix::bytes([shape[0], shape[1]]));
        let mut held = Stage::of_weight(run, &shape, size, codes);
        let in_both_types =
            |len: usize| [size, 4].map(|size| Blocks::one(len as f64 * size as f64));
        (held.whole, held.shards) = (in_both_types(len), in_both_types(own));
        self.last_state = Blocks::NONE;
        for (name, dtype, len) in layout.tensors() {
            let tensor = Blocks::one(len as f64 * dtype.size() as f64 * share);
            if layout.is_remainder(name) {
                held.master += tensor;
            } else {
                held.moments += tensor;
                self.last_state = self.last_state.or(tensor);
            }
        }
        let is_in_file = |place: &Place| share < 1.0 || matches!(place, Place::File(_));
        let brought = held.parked.when(is_in_file(&run.offload.weights))
            + (held.master + held.moments).when(is_in_file(&run.offload.state))
            + held.shards[0].when(share < 1.0);
        self.brought = self.brought.or(brought.times(1.0 / share));
        self.coding = self.coding.or(held.whole[0].when(is_int8));
        self.add(run, parameter, held);
        Ok(())
    }

    /// That of a rank which runs only these of the model's `stages`, and their numbers here.
    pub fn of_rank(&self, stages: Range<usize>) -> (Self, Range<usize>) {
        let (mut state, last) = (self.clone(), self.stages.len() - 1);
        let blocks =
            |stage: usize| (((stage - 1) as f64 / self.depth).round() as usize).min(last - 1);
        let is_past_head = |stage: usize| (stage - 1) as f64 > self.depth * (last - 1) as f64 + 0.5;
        let here = |stage| {
            if stage == 0 { 0 } else { 1 + blocks(stage) + usize::from(is_past_head(stage)) }
        };
        let own = here(stages.start)..here(stages.end).max(here(stages.start) + 1);
        let others = state.stages.iter_mut().enumerate().filter(|(stage, _)| !own.contains(stage));
        others.for_each(|(_, held)| *held = Stage::default());
        if own.contains(&0) {
            state.stages[last].fetched += self.tied.fetched.when(own.contains(&last));
        } else if own.contains(&last) {
            state.stages[last].add(self.tied);
        }
        (state, own)
    }

    /// The gradient of a tied token table.
    pub fn tied_gradient(&self) -> Blocks {
        self.tied.whole[0]
    }

    /// How many of the model's stages number `stage` stands for.
    pub fn copies(&self, stage: usize) -> f64 {
        if (1..self.stages.len() - 1).contains(&stage) { self.depth } else { 1.0 }
    }

    /// The sum of what `pick` takes of each stage.
    pub fn total(&self, pick: impl Fn(&Stage) -> Blocks) -> Blocks {
        self.stages.iter().enumerate().map(|(stage, it)| pick(it).times(self.copies(stage))).sum()
    }

    /// Room for what it takes of any one.
    pub fn most(&self, pick: impl Fn(&Stage) -> Blocks) -> Blocks {
        self.stages.iter().map(pick).fold(Blocks::NONE, Blocks::or)
    }

    /// All trained weights in FP32.
    pub fn widened(&self) -> Blocks {
        self.total(|stage| stage.whole[1])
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
