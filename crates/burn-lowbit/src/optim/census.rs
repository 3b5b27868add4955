//! Finds a module's float parameters, and what is to be known of each before it gets its settings.

use std::collections::HashMap;

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Tensor};

use super::Group;
use crate::nn::STABLE_CONTAINER;
use crate::parameters::CODES;
use crate::{Error, Parallel};

/// Those of `module`, in the order of their first places. Every rank of a pipeline must take part.
pub(super) fn census(module: &impl Module, parallel: &Parallel) -> Result<Vec<Found>, Error> {
    let (levels, found, indices) = Default::default();
    let mut census = Census { parallel, levels, found, indices, last: 0, conflict: None };
    module.visit(&mut census);
    let (mut found, pipeline) =
        (census.conflict.map_or(Ok(census.found), Err)?, &parallel.pipeline);
    let held =
        pipeline.gather(&Vec::from_iter(found.iter().map(|it| !parallel.depot.is_absent(it.id))));
    for (index, found) in found.iter_mut().enumerate() {
        let holders: Vec<_> =
            (0..held.len()).filter(|&it| held[it].get(index) == Some(&true)).collect();
        found.holders = holders.len();
        if holders.is_empty()
            || found.trainable && holders.len() > 1 && holders != [0, held.len() - 1]
        {
            let problem = format!(
                "is on the ranks {holders:?} of a pipeline, and not on one or at both ends"
            );
            return Err(Error::parameter(&found.paths[0], problem));
        }
    }
    Ok(found)
}

/// A float parameter, with every place where it stands.
pub(super) struct Found {
    pub id: ParamId,
    pub paths: Vec<String>,
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub device: Device,
    pub trainable: bool,
    pub is_stable_embedding: bool,
    /// Whether it is a [`Weight`](crate::nn::Weight)'s.
    pub is_weight: bool,
    /// Whether it stands in for codes. If it is trained, `shape` is theirs.
    pub has_codes: bool,
    /// How many ranks of the pipeline have it.
    pub holders: usize,
    /// Burn's name for the struct that it first stands in.
    pub container: String,
}

impl Found {
    pub fn is_in(&self, group: &Group) -> bool {
        self.paths.iter().any(|path| group.parameters.matches(&self.id, Some(path)))
    }
}

struct Census<'a> {
    parallel: &'a Parallel,
    /// Each level's field, and Burn's name for what it is a field of.
    levels: Vec<(String, String)>,
    found: Vec<Found>,
    indices: HashMap<ParamId, usize>,
    /// The index of the one that was seen last.
    last: usize,
    conflict: Option<Error>,
}

impl ModuleVisitor for Census<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.levels.push((name.to_owned(), container.to_owned()));
        if container == CODES {
            self.found[self.last].is_weight = true;
        }
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.levels.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if self.levels.iter().any(|(_, container)| container == CODES) {
            // INT8 codes have a scale for each row.
            let owner = &mut self.found[self.last];
            owner.has_codes = true;
            if owner.trainable {
                owner.shape[0] = self.parallel.shape_of(param)[0];
            }
            return;
        }
        let container = self.levels.last().map_or("", |(_, container)| container);
        let index = *self.indices.entry(param.id).or_insert(self.found.len());
        if index == self.found.len() {
            self.found.push(Found {
                id: param.id,
                paths: Vec::new(),
                shape: self.parallel.shape_of(param),
                dtype: param.dtype(),
                device: param.device().inner(),
                trainable: param.is_require_grad(),
                is_stable_embedding: false,
                is_weight: false,
                has_codes: false,
                holders: 1,
                container: container.to_owned(),
            });
        }
        let names: Vec<&str> = self.levels.iter().map(|(name, _)| name.as_str()).collect();
        let (found, path) = (&mut self.found[index], names.join("."));
        self.last = index;
        let has_shape = found.has_codes || found.shape == self.parallel.shape_of(param);
        if !has_shape || found.trainable != param.is_require_grad() {
            let problem = format!(
                "has the id of `{}`, but another shape, or only one of them is frozen",
                found.paths[0]
            );
            self.conflict.get_or_insert(Error::parameter(&path, problem));
        }
        found.paths.push(path);
        found.is_stable_embedding |= container == STABLE_CONTAINER;
    }
}
