//! `cuda_graph`: a step's forward and backward passes as one launch.
//!
//! The update stays outside the graph, since its rate and its random keys change with each step. The host
//! queues it while the graph runs.

use burn::tensor::Device;
use burn_lowbit::optim::GradientSums;
use lowbit_kernels::Graph;
use neox_config::{Offload, Run, Storage, Update};
use neox_model::{GptNeox, TokenBatch};

/// So many steps of one form come before it is recorded. They compile its kernels and show its memory by
/// phase, and a loss scale that is still falling is not worth a recording.
const STEPS_BEFORE: usize = 2;

#[derive(Debug, Default)]
pub(crate) struct Replay {
    is_on: bool,
    /// Why it has turned itself off, until the user is told.
    pub warning: Option<String>,
    /// What a graph has built in: the loss scale, and the shapes of the micro batches.
    form: (f64, Vec<[usize; 2]>),
    steps_in_form: usize,
    recording: Option<Recording>,
}

#[derive(Debug)]
struct Recording {
    graph: Graph,
    /// What it reads.
    batches: Vec<TokenBatch>,
    /// What it writes.
    sums: GradientSums,
}

impl Replay {
    pub fn new(run: &Run) -> Self {
        match obstacle(run).filter(|_| run.cuda_graph) {
            Some(why) => Self::off(why),
            None => Self { is_on: run.cuda_graph, ..Self::default() },
        }
    }

    fn off(why: &str) -> Self {
        let warning = format!("warning: this run goes on without `cuda_graph`: {why}");
        Self { warning: Some(warning), ..Self::default() }
    }

    /// Gives the graph's memory back, until the next step records it again.
    pub fn release(&mut self) {
        self.recording = None;
    }

    /// What `pass` makes of `batches`, unless the caller is to take this step's pass itself. The next
    /// step overwrites it.
    pub fn gradients(
        &mut self,
        (model, device): (&GptNeox, &Device),
        loss_scale: f64,
        batches: &[TokenBatch],
        pass: impl Fn(&[TokenBatch]) -> GradientSums,
    ) -> Option<GradientSums> {
        if !self.is_on {
            return None;
        } else if !batches.iter().all(TokenBatch::is_plain) {
            *self = Self::off("masked or packed batches differ from step to step");
            return None;
        }
        let form = (loss_scale, batches.iter().map(|it| it.inputs.dims()).collect());
        if form != self.form {
            (self.form, self.steps_in_form, self.recording) = (form, 0, None);
        }
        self.steps_in_form += 1;
        if self.steps_in_form <= STEPS_BEFORE {
            return None;
        }
        let record = || Recording::new(model, device, batches, pass);
        let recording = self.recording.take().map_or_else(record, Ok);
        match recording.and_then(|it| it.replay(model, batches).map(|()| it)) {
            Ok(recording) => Some(self.recording.insert(recording).sums.share(model)),
            Err(why) => {
                *self = Self::off(&why);
                None
            }
        }
    }
}

impl Recording {
    fn new(
        model: &GptNeox,
        device: &Device,
        like: &[TokenBatch],
        pass: impl Fn(&[TokenBatch]) -> GradientSums,
    ) -> Result<Self, String> {
        // Not the caller's own tensors, which replays would overwrite.
        let blank = |batch: &TokenBatch| {
            let [samples, length] = batch.inputs.dims();
            TokenBatch::new(&vec![0; samples * (length + 1)], length, device)
        };
        let batches: Vec<_> = like.iter().map(blank).collect();
        let (graph, sums) = Graph::record(device, model, || pass(&batches))?;
        Ok(Self { graph, batches, sums })
    }

    fn replay(&self, model: &GptNeox, batches: &[TokenBatch]) -> Result<(), String> {
        let pairs = self.batches.iter().zip(batches);
        let inputs =
            pairs.flat_map(|(own, new)| [[&own.inputs, &new.inputs], [&own.targets, &new.targets]]);
        self.graph.replay(model, inputs)
    }
}

/// What in `run` needs the host during a pass, or makes one pass's launches differ from another's.
fn obstacle(run: &Run) -> Option<&'static str> {
    let has_codes = run.int8.is_some()
        || run.frozen.as_ref().is_some_and(|frozen| frozen.base != Storage::Float)
        || run.optimizer.has_int8_weights();
    let has_dropout = run.model.hidden_dropout > 0.0 || run.model.attention_dropout > 0.0;
    let is_profiled = run.wall_clock_breakdown || run.memory_profiling || run.profile.is_some();
    let obstacles = [
        (run.parallel.ranks() > 1, "ranks exchange tensors during a pass"),
        (run.offload != Offload::default(), "offloaded tensors move during a pass"),
        (run.optimizer.update == Update::InBackward, "the update is part of the backward pass"),
        (has_dropout, "dropout draws other masks at each step"),
        (has_codes, "it takes no weights or products in INT8 or NF4"),
        (is_profiled, "profiling and `wall_clock_breakdown` wait for each phase"),
    ];
    obstacles.into_iter().find_map(|(applies, why)| applies.then_some(why))
}
