//! Saving and restoring, a tensor at a time and in a file format of the caller's choice.

use std::collections::BTreeMap;

use burn::tensor::TensorData;
use serde::{Deserialize, Serialize};

use super::MixedPrecision;
use crate::{Error, LossScalerState, StateTensor};

/// The part of an optimizer's state that is not a tensor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    /// Steps that were not skipped.
    pub updates: u64,
    /// The loss scaler.
    pub scaler: LossScalerState,
    /// Updates by parameter path. A parameter that goes without a gradient falls behind.
    pub parameter_updates: BTreeMap<String, u64>,
}

impl MixedPrecision {
    /// The counters to save beside [`state_tensors`](Self::state_tensors).
    pub fn counters(&self) -> Counters {
        let counts = self.states().map(|(path, state)| (path.to_owned(), state.updates()));
        Counters {
            updates: self.updates,
            scaler: self.scaler.state(),
            parameter_updates: counts.collect(),
        }
    }

    /// Every state tensor, named `<parameter path>.<part>`. These are handles and not copies:
    /// drop them before the next step, or it cannot work in place.
    pub fn state_tensors(&self) -> impl Iterator<Item = (String, StateTensor)> {
        self.states().flat_map(|(path, state)| {
            state
                .tensors()
                .into_iter()
                .map(move |(part, tensor)| (format!("{path}.{part}"), tensor))
        })
    }

    /// Takes on saved state, asking `fetch` for each tensor by name. Restore the module's own
    /// weights beside it.
    ///
    /// State that is missing, left over, or of another size or format is an error, never a reset.
    pub fn restore(
        mut self,
        counters: &Counters,
        mut fetch: impl FnMut(&str) -> Option<TensorData>,
    ) -> Result<Self, Error> {
        if let Some(path) =
            counters.parameter_updates.keys().find(|path| !self.states.contains_key(*path))
        {
            return Err(Error::state(path, "is for a parameter that this module does not train"));
        }
        self.scaler.restore(counters.scaler)?;
        self.updates = counters.updates;
        for (path, state) in std::mem::take(&mut self.states) {
            let updates = counters
                .parameter_updates
                .get(&path)
                .ok_or_else(|| Error::state(&path, "is missing"))?;
            let state = state.restored(&path, *updates, &mut fetch)?;
            self.states.insert(path, state);
        }
        Ok(self)
    }
}
