//! Walks over a module's float parameters by path, such as `layers.0.mlp.weight`.
//!
//! Paths, unlike Burn's parameter ids, are the same in every process.

use std::any::Any;
use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Tensor};
use lowbit_kernels::Int8Matrix;

/// The container of a [`Weight`](crate::nn::Weight)'s codes. Their scales are no parameters, and these
/// walks pass over them.
pub(crate) const CODES: &str = "Struct:Weight";

/// What holds the place of a weight's codes while the optimizer has them.
pub(crate) fn vacant_codes() -> Int8Matrix {
    Int8Matrix::from_codes(&[0], Tensor::zeros([1], (&Device::flex(), DType::F32)))
}

/// The id of tensor number `part`, from 1, of the codes that the parameter `stand_in` stands in for. So
/// the clones of a tied weight have the same.
pub(crate) fn code_id(stand_in: ParamId, part: u64) -> ParamId {
    ParamId::from(stand_in.val().wrapping_add(part))
}

/// Those of INT8's words and scales.
pub(crate) fn int8_ids(stand_in: ParamId) -> [ParamId; 2] {
    [1, 2].map(|part| code_id(stand_in, part))
}

/// Looks at each float parameter, for [`visit_parameters`].
pub trait ParameterVisitor {
    /// Called once for each place where a parameter stands.
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>);
}

/// Replaces each float parameter, for [`map_parameters`].
pub trait ParameterMapper {
    /// Called once for each place where a parameter stands.
    fn map<const D: usize>(&mut self, path: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>>;
}

/// Shows `visitor` the float parameters of `module`, in the order of their fields.
pub fn visit_parameters(module: &impl Module, visitor: &mut impl ParameterVisitor) {
    module.visit(&mut WithPath { path: Vec::new(), in_codes: false, inner: visitor });
}

/// Passes the float parameters of `module` through `mapper`, in the order of their fields.
pub fn map_parameters<M: Module>(module: M, mapper: &mut impl ParameterMapper) -> M {
    module.map(&mut WithPath { path: Vec::new(), in_codes: false, inner: mapper })
}

struct WithPath<'a, T> {
    path: Vec<String>,
    in_codes: bool,
    inner: &'a mut T,
}

impl<T: ParameterVisitor> ModuleVisitor for WithPath<'_, T> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.push(name.to_owned());
        self.in_codes |= container == CODES;
    }

    fn exit_module(&mut self, _name: &str, container: &str) {
        self.path.pop();
        self.in_codes &= container != CODES;
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !self.in_codes {
            self.inner.visit(&self.path.join("."), param);
        }
    }
}

impl<T: ParameterMapper> ModuleMapper for WithPath<'_, T> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.push(name.to_owned());
        self.in_codes |= container == CODES;
    }

    fn exit_module(&mut self, _name: &str, container: &str) {
        self.path.pop();
        self.in_codes &= container != CODES;
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.in_codes { param } else { self.inner.map(&self.path.join("."), param) }
    }
}

/// Changes a parameter's value outside autodiff, and puts it back as the leaf that it was.
///
/// `change` gets the only handle to the value, unless the module has been cloned.
pub(crate) fn replace_value<const D: usize>(
    param: Param<Tensor<D>>,
    change: impl FnOnce(Tensor<D>) -> Tensor<D>,
) -> Param<Tensor<D>> {
    param.map(|value| {
        let (device, trainable) = (value.device(), value.is_require_grad());
        let value = change(value.inner());
        match device.gradient_checkpointing_strategy() {
            Some(strategy) => value
                .autodiff()
                .with_gradient_checkpointing_strategy(strategy)
                .set_require_grad(trainable),
            None => value,
        }
    })
}

/// As [`map_parameters`], but a parameter that stands in two places is mapped once, and stays one.
pub(crate) fn map_once<M: Module>(module: M, mapper: &mut impl ParameterMapper) -> M {
    map_parameters(module, &mut Once { done: HashMap::new(), inner: mapper })
}

struct Once<'a, T> {
    done: HashMap<ParamId, Box<dyn Any>>,
    inner: &'a mut T,
}

impl<T: ParameterMapper> ParameterMapper for Once<'_, T> {
    fn map<const D: usize>(&mut self, path: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if let Some(done) = self.done.get(&param.id).and_then(|it| it.downcast_ref::<Tensor<D>>()) {
            return param.map(|_| done.clone());
        }
        let param = self.inner.map(path, param);
        self.done.insert(param.id, Box::new(param.val()));
        param
    }
}

/// Where each float parameter first stands in a module. A stage of it has other paths, but the same ids.
#[derive(Debug, Default)]
pub(crate) struct Paths {
    by_id: HashMap<ParamId, String>,
    places: HashMap<String, usize>,
}

impl Paths {
    pub fn of(module: &impl Module) -> Self {
        let mut paths = Self::default();
        visit_parameters(module, &mut paths);
        paths
    }

    pub fn get(&self, id: ParamId) -> Option<&str> {
        self.by_id.get(&id).map(String::as_str)
    }

    /// A key that sorts them in the order of the module's fields.
    pub fn place(&self, path: &str) -> usize {
        self.places[path]
    }
}

impl ParameterVisitor for Paths {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        self.places.insert(path.to_owned(), self.places.len());
        self.by_id.entry(param.id).or_insert_with(|| path.to_owned());
    }
}
