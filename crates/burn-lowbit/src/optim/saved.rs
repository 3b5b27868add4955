//! Saving and restoring, a tensor at a time and in a container of the caller's choice.

use std::collections::BTreeMap;
use std::ops::Not;

use burn::tensor::{DType, TensorData};
use lowbit_kernels::{BLOCK_SIZE, Layout};
use lowbit_spec::{BLOCK_SIZES, Bounds, LossScalerState, SecondMoment, StateFormat, WeightFormat};
use serde::{Deserialize, Serialize};

use super::slot::Slot;
use super::{Lowbit, StateTensor};
use crate::Error;
use crate::monitor::MonitorState;

/// Version 2 adds INT8 weights and factored moments. State without those is written as version 1.
const NEWEST_VERSION: u32 = 2;
/// The name under which a header is stored beside the tensors.
pub(crate) const HEADER: &str = "header";

/// All of an optimizer's state that is not a tensor, and what its tensors mean.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Header {
    /// The version of the stored format.
    pub version: u32,
    /// The [name](super::RuleConfig::name) of the update rule.
    pub rule: String,
    /// How many moments it keeps.
    pub moments: usize,
    /// Steps that were not skipped.
    pub updates: u64,
    /// The loss scaler.
    pub scaler: LossScalerState,
    /// The gradient norm that the next step [in the backward pass](super::InBackward) clips by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_norm: Option<f64>,
    /// What monitoring remembers, if it is on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub monitor: Option<MonitorState>,
    /// Every float parameter by path, with nothing for those that have always been frozen.
    pub parameters: BTreeMap<String, Option<SavedParameter>>,
}

/// What a [`Header`] says of one parameter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SavedParameter {
    /// The weight's shape.
    pub shape: Vec<usize>,
    /// The weight's type.
    pub dtype: DType,
    /// How the weight is stored.
    pub weights: WeightFormat,
    /// How the moments are stored.
    pub state: StateFormat,
    /// Elements that share scales.
    pub block_size: usize,
    /// Whether its second moment is kept by row and by column.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub factored: bool,
    /// Its own count of updates, which falls behind when it goes without a gradient.
    pub updates: u64,
    /// The name of its rule, if a group gives it another than the header's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
}

impl Header {
    pub(crate) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("its maps have strings for keys")
    }

    /// Reads the version first, so that a later format is refused as that.
    pub(crate) fn from_json(json: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let unreadable = |error| Error::state(HEADER, format!("is unreadable: {error}"));
        check_version(serde_json::from_slice::<Versioned>(json).map_err(unreadable)?.version)?;
        serde_json::from_slice(json).map_err(unreadable)
    }
}

fn check_version(version: u32) -> Result<(), Error> {
    let problem = format!(
        "was saved with format version {version}, and this optimizer reads 1 to {NEWEST_VERSION}"
    );
    (1..=NEWEST_VERSION)
        .contains(&version)
        .then_some(())
        .ok_or_else(|| Error::state(HEADER, problem))
}

/// Refuses a saved setting that is not the present one.
fn differ(name: &str, what: &str, saved: impl ToString, now: impl ToString) -> Result<(), Error> {
    let (saved, now) = (saved.to_string(), now.to_string());
    if saved == now {
        return Ok(());
    }
    Err(Error::state(name, format!("was saved with {what} {saved}, and this optimizer has {now}")))
}

impl Slot {
    fn describe(&self, usual_rule: &str) -> SavedParameter {
        let Layout { dtype, weights, state, block_size, factored, .. } = self.layout;
        let (shape, updates) = (self.whole_shape(), self.updates);
        let rule = Some(self.rule.name().to_owned()).filter(|name| name != usual_rule);
        SavedParameter { shape, dtype, weights, state, block_size, factored, updates, rule }
    }

    /// Its layout, with the blocks of `saved` if another [`most_shards`](crate::Parallel::most_shards)
    /// would have chosen those.
    fn as_saved(&self, &SavedParameter { state, block_size, .. }: &SavedParameter) -> Layout {
        let is_block = block_size.is_power_of_two() && BLOCK_SIZES.contains(&block_size);
        let explains = |usual: Layout| match state {
            _ if usual.state == StateFormat::Float32 => false,
            StateFormat::Float32 => block_size == BLOCK_SIZE,
            _ => state == usual.state && is_block && block_size <= usual.block_size,
        };
        let saved = Layout { state, block_size, ..self.layout };
        if self.unsuited.is_some_and(explains) { saved } else { self.layout }
    }

    fn check(&self, path: &str, saved: &SavedParameter, usual_rule: &str) -> Result<(), Error> {
        let now = self.describe(usual_rule);
        differ(path, "the rule", saved.rule.as_deref().unwrap_or(usual_rule), self.rule.name())?;
        differ(path, "shape", format!("{:?}", saved.shape), format!("{:?}", now.shape))?;
        differ(path, "type", format!("{:?}", saved.dtype), format!("{:?}", now.dtype))?;
        differ(path, "weight format", saved.weights, now.weights)?;
        let form = |factored| if factored { SecondMoment::Factored } else { SecondMoment::Full };
        differ(path, "a second moment that is", form(saved.factored), form(now.factored))?;
        differ(path, "state format", saved.state, self.as_saved(saved).state)?;
        differ(path, "block size", saved.block_size, self.as_saved(saved).block_size)?;
        if self.layout.len == 0 || saved.updates >= u64::MAX / 2 {
            return Err(Error::state(path, "is not one that an optimizer could have saved"));
        }
        Ok(())
    }
}

impl Lowbit {
    /// What to save beside [`whole_state`](Self::whole_state). [`save`](Self::save) does both.
    pub fn header(&self) -> Header {
        let describe = |(path, slot): (&String, &Slot)| {
            (path.clone(), slot.state.is_some().then(|| slot.describe(self.config.rule.name())))
        };
        Header {
            version: 1 + u32::from(self.slots.values().any(|slot| slot.layout.is_by_rows())),
            rule: self.config.rule.name().to_owned(),
            moments: self.config.rule.moments().count(),
            updates: self.updates,
            scaler: self.scaler.state(),
            last_norm: self.last_norm,
            monitor: self.config.monitor.map(|_| self.monitor.clone()),
            parameters: self.slots.iter().map(describe).collect(),
        }
    }

    /// This process's state tensors, named `<parameter path>.<part>`. These are handles and not
    /// copies: drop them before the next step, or it cannot work in place.
    pub fn state_tensors(&self) -> impl Iterator<Item = (String, StateTensor)> {
        self.slots.iter().flat_map(|(path, slot)| {
            let tensors = slot.layout.tensors().zip(slot.state.iter().flatten());
            let own = tensors.filter(|(_, tensor)| !tensor.is_absent());
            own.map(move |((part, ..), it)| (format!("{path}.{part}"), it.clone().into_own()))
        })
    }

    /// Takes on saved state, from any backend, asking `fetch` for each tensor by name. Restore the
    /// module's own weights beside it.
    ///
    /// # Errors
    /// State that is missing, left over, or of another rule, size or format is an error, never a
    /// reset. Hyperparameters may differ.
    pub fn restore(
        mut self,
        header: &Header,
        fetch: impl FnMut(&str) -> Option<TensorData>,
    ) -> Result<Self, Error> {
        self.restore_in_place(header, fetch).map(|()| self)
    }

    /// Replaces one parameter's state at a time, so an error may leave a mixture.
    pub(crate) fn restore_in_place(
        &mut self,
        header: &Header,
        mut fetch: impl FnMut(&str) -> Option<TensorData>,
    ) -> Result<(), Error> {
        for (path, slot) in &mut self.slots {
            let saved = header.parameters.get(path).and_then(Option::as_ref).map(|it| it.dtype);
            slot.layout = slot.narrowed.filter(|it| Some(it.dtype) == saved).unwrap_or(slot.layout);
        }
        self.check_header(header)?;
        self.scaler.restore(header.scaler)?;
        (self.updates, self.skips_in_a_row, self.last_norm) = (header.updates, 0, header.last_norm);
        self.monitor = header.monitor.clone().unwrap_or_default();
        // Someone has acted on the loss scale, and will want to know if that was not enough.
        if self.scaler.scale() != header.scaler.scale {
            self.monitor.rearm();
        }
        for (path, slot) in &mut self.slots {
            slot.updates = 0;
            // Dropped first, so that the two are never held at once.
            slot.state = None;
            if let Some(Some(saved)) = header.parameters.get(path) {
                // Blocks can shrink with no loss, and cannot grow.
                let (stored, own) = (slot.as_saved(saved), slot.layout);
                let coarseness = |it: &Layout| (it.state != StateFormat::Float32, it.block_size);
                slot.layout = std::cmp::min_by_key(own, stored, coarseness);
                slot.updates = saved.updates;
                slot.state = Some(slot.restored(path, stored, &self.parallel, &mut fetch)?);
            }
        }
        self.parallel.offload.check()
    }

    fn check_header(&self, header: &Header) -> Result<(), Error> {
        check_version(header.version)?;
        header.last_norm.iter().try_for_each(|&it| Bounds::NonNegative.check("last_norm", it))?;
        differ(HEADER, "the rule", &header.rule, self.config.rule.name())?;
        differ(
            HEADER,
            "a count of moments of",
            header.moments,
            self.config.rule.moments().count(),
        )?;
        for (path, saved) in &header.parameters {
            match (saved, self.slots.get(path)) {
                (Some(saved), Some(slot)) => slot.check(path, saved, &header.rule)?,
                (Some(_), None) => {
                    return Err(Error::state(path, "is for a parameter that this module lacks"));
                }
                (None, _) => {}
            }
        }
        let unsaved = |(path, slot): &(&String, &Slot)| {
            slot.state.is_some() && !header.parameters.contains_key(*path)
        };
        self.slots
            .iter()
            .find(unsaved)
            .map_or(Ok(()), |(path, _)| Err(Error::state(path, "is missing")))
    }
}
