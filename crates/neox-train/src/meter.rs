//! Measures memory by category and by phase, from the allocator's count of the bytes in use.

use burn::tensor::Device;
use lowbit_kernels::high_water;
use neox_metrics::{MemoryUse, Phase, PhasePeaks, StepRow};

use crate::Trainer;

/// The steps of a process that are measured even where that takes time. The first may lack what
/// the allocator and the kernels settle into.
const FIRST_STEPS: u64 = 2;

/// Who counts the bytes in use.
enum Counter {
    /// [`neox_alloc::Allocator`], which costs nothing to ask.
    Heap,
    /// A CubeCL device's pool. Asking waits for the launch queue.
    Pool(Device),
}

impl Counter {
    /// The bytes in use now, and the most since the last reading.
    fn read(&self) -> (u64, u64) {
        match self {
            Self::Heap => (neox_alloc::in_use(), neox_alloc::take_peak()),
            Self::Pool(device) => {
                let now = device.memory_pool_usage().map_or(0, |pool| pool.bytes_in_use);
                (now, high_water::take().max(now))
            }
        }
    }
}

/// Follows a run from phase to phase.
pub(crate) struct Meter {
    /// Absent on the CPU in a program with another allocator than ours.
    counter: Option<Counter>,
    profiling: bool,
    steps: u64,
    /// The phase under way, with the bytes in use when it began.
    open: Option<(Phase, u64)>,
    /// The most that an update of this step has freed, which is its gradients.
    freed: u64,
    /// In use after the last update.
    at_rest: u64,
    of_step: PhasePeaks,
    of_run: PhasePeaks,
    fullest: Option<MemoryUse>,
}

impl Meter {
    /// Starts in the phase of loading. With `profiling`, every step is measured and reported.
    pub fn new(device: &Device, profiling: bool) -> Self {
        let counter = match device.memory_pool_usage() {
            Some(_) => Some(Counter::Pool(device.clone())),
            None => (neox_alloc::in_use() > 0).then_some(Counter::Heap),
        };
        let mut meter = Self {
            counter,
            profiling,
            steps: 0,
            open: None,
            freed: 0,
            at_rest: 0,
            of_step: PhasePeaks::default(),
            of_run: PhasePeaks::default(),
            fullest: None,
        };
        meter.cross(Some(Phase::Loading));
        meter
    }

    /// Why profiling will record nothing, if it will not.
    pub fn obstacle(&self) -> Option<&'static str> {
        (self.profiling && self.counter.is_none()).then_some(
            "`memory_profiling` will record nothing: on the CPU it needs `neox_alloc::Allocator` \
             as the program's global allocator",
        )
    }

    pub fn begin_step(&mut self) {
        self.steps += 1;
        self.freed = 0;
        self.of_step = PhasePeaks::default();
    }

    /// Ends the open phase, if there is one, and begins `next`.
    pub fn cross(&mut self, next: Option<Phase>) {
        let Some(counter) = self.counter() else {
            return;
        };
        let (now, peak) = counter.read();
        high_water::watch(next.is_some());
        if let Some((phase, before)) = self.open {
            for peaks in [&mut self.of_step, &mut self.of_run] {
                peaks.raise(phase, peak.max(before));
            }
            if phase == Phase::Optimizer {
                (self.freed, self.at_rest) = (self.freed.max(before.saturating_sub(now)), now);
            }
        }
        self.open = next.map(|phase| (phase, now));
    }

    /// Splits the peak of the step that has just ended. Only profiling puts that into its `row`.
    pub fn end_step(&mut self, trainer: &Trainer, row: &mut StepRow) {
        if self.counter().is_none() {
            return;
        }
        let state = trainer.optimizer.footprint();
        let peak = self.of_step.highest();
        let memory = MemoryUse {
            weights: trainer.optimizer.parallel().weight_bytes(&trainer.model) as u64,
            master: state.remainders as u64,
            gradients: self.freed,
            optimizer: state.moments as u64,
            activations: peak.saturating_sub(self.at_rest + self.freed),
            other: 0,
        };
        if self.fullest.is_none_or(|fullest| fullest.tensors() < memory.tensors()) {
            self.fullest = Some(memory);
        }
        if self.profiling {
            row.memory = Some(memory.filled_to(row.peak_bytes));
            row.phase_peak_bytes = Some(self.of_step.clone());
        }
    }

    /// The fullest step so far as a split of `held` bytes, and the peak of each phase.
    pub fn so_far(&self, held: u64) -> Option<(MemoryUse, &PhasePeaks)> {
        self.fullest.map(|memory| (memory.filled_to(held), &self.of_run))
    }

    /// Whether the step under way is one of the first of this process.
    pub fn is_early(&self) -> bool {
        self.steps <= FIRST_STEPS
    }

    /// The counter, if the step under way is measured.
    fn counter(&self) -> Option<&Counter> {
        let is_free = matches!(self.counter, Some(Counter::Heap));
        self.counter.as_ref().filter(|_| is_free || self.profiling || self.is_early())
    }
}

/// A run that fails inside a phase must not leave the kernels watching.
impl Drop for Meter {
    fn drop(&mut self) {
        high_water::watch(false);
    }
}
