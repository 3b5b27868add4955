//! Where a module's matrices wait, if not in the module.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::module::{Module, ParamId, list_param_ids};
use burn::tensor::{DType, Device};

use super::Parked;

#[derive(Clone, Debug, Default)]
pub(crate) struct Depot(Arc<Mutex<HashMap<ParamId, Deposit>>>);

#[derive(Clone, Debug)]
pub(crate) struct Deposit {
    pub shape: Vec<usize>,
    /// The one that computes with it.
    pub device: Device,
    pub parked: Parked,
}

impl Depot {
    fn lock(&self) -> MutexGuard<'_, HashMap<ParamId, Deposit>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has(&self, id: ParamId) -> bool {
        self.lock().contains_key(&id)
    }

    pub fn is_absent(&self, id: ParamId) -> bool {
        self.lock().get(&id).is_some_and(|deposit| deposit.parked.is_absent())
    }

    /// Another handle to it.
    pub fn get(&self, id: ParamId) -> Option<Deposit> {
        self.lock().get(&id).cloned()
    }

    pub fn put(&self, id: ParamId, deposit: Deposit) {
        self.lock().insert(id, deposit);
    }

    /// The only handle to it, so that it can be overwritten.
    pub fn take(&self, id: ParamId) -> Option<Deposit> {
        self.lock().remove(&id)
    }

    pub fn put_absent(&self, id: ParamId, shape: Vec<usize>, device: Device, dtype: DType) {
        self.put(id, Deposit { shape, device, parked: Parked::absent(dtype) });
    }

    /// The parameters of `part` that this process has here, each once.
    pub fn ids_in(&self, part: &impl Module) -> Vec<ParamId> {
        let (deposits, mut ids) = (self.lock(), Vec::new());
        for id in if deposits.is_empty() { Vec::new() } else { list_param_ids(part) } {
            if deposits.get(&id).is_some_and(|it| !it.parked.is_absent()) && !ids.contains(&id) {
                ids.push(id);
            }
        }
        ids
    }
}
