//! The optimizer and the scheduler that the `Learner` is given. They do nothing but save and load.

use burn::module::{Param, ParamGroup, ParamId};
use burn::optim::lr_scheduler::{LrScheduler, LrSchedulerRecord};
use burn::optim::{
    DynOptimizer, DynState, GradientsParams, LearningRate, ModuleOptimizer, SgdConfig, StateSink,
    StateSource,
};
use burn::tensor::kind::BridgeTensor;
use burn::tensor::{Device, Tensor, TensorData};

use super::training::{Shared, Training};
use crate::Error;
use crate::optim::saved::{HEADER, Header};

pub(super) fn handles(shared: &Shared) -> (ModuleOptimizer, impl LrScheduler + use<>) {
    // Only a group can hold a `DynOptimizer`, and this one leaves nothing to the SGD under it.
    let mut optimizer =
        SgdConfig::new().init().with_group(ParamGroup::all(), StateHandle(shared.clone()), None);
    enrol(&mut optimizer);
    (optimizer, ScheduleHandle(shared.clone()))
}

/// A `ModuleOptimizer` records state only for the parameters that it has stepped. This steps a
/// dummy, under whose id all of ours is then recorded.
pub(super) fn enrol(optimizer: &mut ModuleOptimizer) {
    let (id, zero) = (ParamId::from(0u64), Tensor::<1>::zeros([1], &Device::flex()));
    let mut grads = GradientsParams::new();
    grads.register(id, zero.clone());
    optimizer.step(0.0, Param::initialized(id, zero.autodiff()), grads);
}

struct StateHandle(Shared);

impl DynOptimizer for StateHandle {
    fn step_dyn(
        &self,
        rank: usize,
        _lr: LearningRate,
        dummy: BridgeTensor,
        _grad: BridgeTensor,
        _state: Option<DynState>,
    ) -> (BridgeTensor, Option<DynState>) {
        (dummy, Some(DynState::create((), rank)))
    }

    fn to_device_dyn(&self, state: DynState, _device: &Device) -> DynState {
        state
    }

    fn state_flatten(&self, prefix: &str, _state: &DynState, out: &mut StateSink) {
        let Training { optimizer, error, .. } = &*self.0.lock();
        if let Some(error) = error {
            panic!(
                "a checkpoint was asked for after training had failed ({error}): give `learner` the interrupter of its own `SupervisedTraining`"
            );
        }
        // Burn's record has no place for text.
        let header = optimizer.header().to_json().into_bytes();
        let shape = [header.len()];
        out.push_tensor(prefix, HEADER, TensorData::new(header, shape));
        for (name, tensor) in optimizer.state_tensors() {
            out.push_tensor(prefix, &name, tensor.to_data());
        }
    }

    /// State goes to its parameter's device, and not to the default one that Burn offers.
    fn state_unflatten(
        &self,
        rank: usize,
        prefix: &str,
        source: &mut StateSource,
        _default: &Device,
    ) -> Option<DynState> {
        let mut training = self.0.lock();
        let mut fetch = |name: &str| source.take_tensor(prefix, name);
        let foreign = || Error::state(HEADER, "is missing: the record is another optimizer's");
        let restored = fetch(HEADER)
            .ok_or_else(foreign)
            .and_then(|header| Header::from_json(header.as_bytes()))
            .and_then(|header| training.optimizer.restore_in_place(&header, fetch));
        match restored {
            Ok(()) => training.state_loaded = true,
            Err(error) => training.fail(error),
        }
        training.error.is_none().then(|| DynState::create((), rank))
    }
}

#[derive(Clone)]
struct ScheduleHandle(Shared);

/// Burn's terminal renderer clears the interrupter before `launch` returns, and after this.
impl Drop for ScheduleHandle {
    fn drop(&mut self) {
        let mut training = self.0.lock();
        training.learner_error = training.learner_error();
    }
}

impl LrScheduler for ScheduleHandle {
    /// The rate of the coming step, for the `Learner` to show.
    fn step(&mut self) -> LearningRate {
        self.0.lock().schedule.clone().step().base()
    }

    fn to_record(&self) -> LrSchedulerRecord {
        self.0.lock().schedule.to_record()
    }

    fn load_record(&mut self, record: LrSchedulerRecord) {
        let mut training = self.0.lock();
        training.schedule = training.schedule.clone().load_record(record);
    }
}
