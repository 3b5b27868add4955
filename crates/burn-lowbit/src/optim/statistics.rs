//! Finds the layers that keep running statistics, as batch norm does.
//!
//! Those move in steps that 16 bits round away, so they are not converted. Burn's operations take
//! one type, so neither are the parameters beside them.

use std::collections::HashSet;

use burn::module::{Module, Param, ParamId};
use burn::tensor::Tensor;

use crate::parameters::{ParameterMapper, ParameterVisitor, map_parameters, visit_parameters};

/// The paths of such layers. Burn shows a `RunningState` as a frozen parameter. Unlike one, it keeps
/// its id when a mapper gives it another.
pub(super) fn layers_with_statistics(module: &impl Module) -> HashSet<String> {
    let mut probe = Probe { id: ParamId::new(), layers: HashSet::new() };
    visit_parameters(&map_parameters(module.clone(), &mut probe), &mut probe);
    probe.layers
}

/// The layer of which the parameter at `path` is a field.
pub(super) fn layer(path: &str) -> &str {
    path.rsplit_once('.').map_or("", |(layer, _)| layer)
}

struct Probe {
    id: ParamId,
    layers: HashSet<String>,
}

impl ParameterMapper for Probe {
    fn map<const D: usize>(&mut self, _: &str, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.id = self.id;
        param
    }
}

impl ParameterVisitor for Probe {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        if param.id != self.id {
            self.layers.insert(layer(path).to_owned());
        }
    }
}
