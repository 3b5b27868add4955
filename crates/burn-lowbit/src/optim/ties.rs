//! A parameter that stands in several stages can be updated in place only once the later ones have
//! let go of it.

use std::any::Any;
use std::collections::{HashMap, HashSet};

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId, Parameter};
use burn::tensor::{Int, Tensor};

use crate::Error;

/// For the id of each stand-in, that of the parameter which it has replaced.
#[derive(Default)]
pub(super) struct Ties(HashMap<ParamId, ParamId>);

impl Ties {
    /// `stage` with stand-ins of one element for its `shared` parameters.
    pub fn loosen<M: Module>(&mut self, stage: M, shared: &HashSet<ParamId>) -> M {
        if shared.is_empty() { stage } else { stage.map(&mut Loosen { ties: self, shared }) }
    }

    /// `module` with the parameters in place of their stand-ins, and an error if it lacks one of them.
    pub fn restore<M: Module>(self, module: M) -> (M, Result<(), Error>) {
        if self.0.is_empty() {
            return (module, Ok(()));
        }
        let mut restore = Restore { ties: self, found: HashMap::new(), is_whole: true };
        module.visit(&mut restore);
        let module = module.map(&mut restore);
        let problem = "a step in the backward pass must be finished with all its stages";
        (module, restore.is_whole.then_some(()).ok_or_else(|| Error::Misuse(problem.into())))
    }
}

struct Loosen<'a> {
    ties: &'a mut Ties,
    shared: &'a HashSet<ParamId>,
}

impl Loosen<'_> {
    fn replace<T: Parameter>(&mut self, param: Param<T>, stand_in: fn(&T) -> T) -> Param<T> {
        if !self.shared.contains(&param.id) {
            return param;
        }
        let stand_in = Param::initialized(ParamId::new(), stand_in(&param));
        self.ties.0.insert(stand_in.id, param.id);
        stand_in
    }
}

impl ModuleMapper for Loosen<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.replace(param, |it| Tensor::empty([1; D], (&it.device(), it.dtype())))
    }

    /// Those of a coded weight are written too.
    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.replace(param, |it| Tensor::empty([1; D], (&it.device(), it.dtype())))
    }
}

struct Restore {
    ties: Ties,
    found: HashMap<ParamId, Box<dyn Any>>,
    is_whole: bool,
}

impl Restore {
    fn note<T: Parameter + 'static>(&mut self, param: &Param<T>) {
        if self.ties.0.values().any(|&id| id == param.id) {
            self.found.insert(param.id, Box::new(param.clone()));
        }
    }

    fn replace<T: Parameter + 'static>(&mut self, param: Param<T>) -> Param<T> {
        let Some(id) = self.ties.0.get(&param.id) else { return param };
        let found = self.found.get(id).and_then(|it| it.downcast_ref::<Param<T>>());
        self.is_whole &= found.is_some();
        found.cloned().unwrap_or(param)
    }
}

impl ModuleVisitor for Restore {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.note(param);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.note(param);
    }
}

impl ModuleMapper for Restore {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.replace(param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.replace(param)
    }
}
