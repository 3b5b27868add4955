//! Parked weights while they are in use, and how a graph finds them again.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::module::{Module, ModuleMapper, Param, ParamId, list_param_ids};
use burn::tensor::{Device, Int, Tensor};
use lowbit_kernels::{Flat, linear_map};

/// Whole tensors on their devices, with their shapes.
type Fetched = HashMap<ParamId, (Flat, Vec<usize>)>;
/// Waits for those.
pub(crate) type Arriving = Box<dyn FnOnce() -> Fetched>;

thread_local! {
    /// The shelf of the stage that is going forward. A layer is given nothing else of the executor's.
    static LENDING: RefCell<Option<Arc<Shelf>>> = const { RefCell::new(None) };
}

/// Holds the weights of one stage at a time. Clones are handles to it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Shelf(Arc<Mutex<Fetched>>);

impl Shelf {
    fn lock(&self) -> MutexGuard<'_, Fetched> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn put(&self, fetched: Fetched) {
        *self.lock() = fetched;
    }

    pub fn clear(&self) {
        self.lock().clear();
    }

    /// What `forward` makes of `stage` with these weights, and whether that will ask for them again.
    pub fn lend<S: Module, T>(&self, stage: &S, forward: impl FnOnce(&S) -> T) -> (T, bool) {
        struct Restore(Option<Arc<Shelf>>);

        impl Drop for Restore {
            fn drop(&mut self) {
                LENDING.set(self.0.take());
            }
        }

        let (ready, lent) = (filled(stage.clone(), &self.lock()), Arc::new(self.clone()));
        let restore = Restore(LENDING.replace(Some(lent.clone())));
        let output = forward(&ready);
        drop(restore);
        (output, Arc::strong_count(&lent) > 1)
    }
}

/// What a graph keeps in place of a weight from a shelf.
#[derive(Debug)]
pub(crate) struct Loan<M> {
    shelf: Arc<Shelf>,
    /// With nothing of what is on the shelf.
    hollow: M,
}

impl<M: Module> Loan<M> {
    pub fn of(weight: &M) -> Option<Self> {
        let shelf = LENDING.with_borrow(Clone::clone)?;
        let fetched = shelf.lock();
        let is_lent = list_param_ids(weight).iter().any(|id| fetched.contains_key(id));
        let hollow = is_lent.then(|| weight.valid().map(&mut Hollow(&fetched)))?;
        drop(fetched);
        Some(Self { shelf, hollow })
    }

    /// The weight again, once its stage is back on the shelf.
    pub fn whole(&self) -> M {
        filled(self.hollow.clone(), &self.shelf.lock())
    }
}

/// `part` with the `fetched` tensors in place of their anchors, to which their gradients go.
pub(super) fn filled<M: Module>(part: M, fetched: &Fetched) -> M {
    if fetched.is_empty() { part } else { part.map(&mut Fill(fetched)) }
}

struct Fill<'a>(&'a Fetched);

impl ModuleMapper for Fill<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some((values, shape)) = self.0.get(&param.id).cloned() else { return param };
        param.map(|anchor| match anchor.is_autodiff() {
            true => linear_map(anchor, |_| values.into_values(shape), |grad| grad),
            false => values.into_values(shape),
        })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        let Some((codes, shape)) = self.0.get(&param.id).cloned() else { return param };
        param.map(|_| codes.into_codes(shape))
    }
}

struct Hollow<'a>(&'a Fetched);

impl ModuleMapper for Hollow<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let is_lent = self.0.contains_key(&param.id);
        if is_lent { param.map(|_| Tensor::empty([1; D], &Device::flex())) } else { param }
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        let is_lent = self.0.contains_key(&param.id);
        if is_lent { param.map(|_| Tensor::empty([1; D], &Device::flex())) } else { param }
    }
}
