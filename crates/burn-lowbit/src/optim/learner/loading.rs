//! A checkpoint's weights, in types that the model can run in.

use std::collections::HashMap;

use burn::module::{Module, Param};
use burn::store::{ModuleRecord, RecordError};
use burn::tensor::{DType, Tensor};

use crate::Lowbit;
use crate::parameters::{
    ParameterMapper, ParameterVisitor, map_parameters, replace_value, visit_parameters,
};

/// Keeps the types of `model`, but for those that `optimizer` takes from a checkpoint. In any other
/// of the record's types, the forward pass would panic before a step could refuse them.
pub(super) fn load<M: Module>(
    model: M,
    record: ModuleRecord,
    optimizer: &Lowbit,
) -> Result<M, RecordError> {
    let mut types = Types { before: HashMap::new(), optimizer };
    visit_parameters(&model, &mut types);
    Ok(map_parameters(model.try_load_record(record)?, &mut types))
}

struct Types<'a> {
    before: HashMap<String, DType>,
    optimizer: &'a Lowbit,
}

impl ParameterVisitor for Types<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        self.before.insert(path.to_owned(), param.dtype());
    }
}

impl ParameterMapper for Types<'_> {
    fn map<const D: usize>(&mut self, path: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (before, loaded) = (self.before[path], param.dtype());
        if loaded == before || self.optimizer.may_narrow(path, loaded) {
            return param;
        }
        replace_value(param, |value| value.cast(before))
    }
}
