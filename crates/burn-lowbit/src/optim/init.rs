//! From a config and a module to each parameter's settings and first state.

use std::collections::{BTreeMap, HashMap};

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Device, Tensor};
use lowbit_kernels::{Layout, ParameterState, RandomKey, convert, has_kernels, supports_dtype};
use lowbit_spec::{LossScalerConfig, SecondMoment, StateFormat, WeightFormat};

use super::codes::{CodesById, put_codes};
use super::config::Settled;
use super::lowbit::Slot;
use super::statistics::{layer, layers_with_statistics};
use super::{Group, Lowbit, LowbitConfig, Precision};
use crate::Error;
use crate::nn::{FROZEN_CONTAINER, STABLE_CONTAINER};
use crate::parallel::{Parallel, Shard, suit_shards};
use crate::parameters::{CODES, ParameterMapper, map_once, replace_value};

impl LowbitConfig {
    /// Converts `module` to the chosen precision, and makes the optimizer for it.
    ///
    /// The module must be on an autodiff device, and its starting weights loaded. Frozen parameters
    /// are converted too, and get no state. All other state is allocated here. Parameters that share
    /// an id must be clones of one another.
    ///
    /// A layer with running statistics, such as `BatchNorm`, stays in FP32 unless a [`Group`] gives it
    /// a precision. Cast its input to the type of its parameters, and its output back.
    ///
    /// Only parameters are converted. Burn's `PositionalEncoding` and `RotaryEncoding` hold plain FP32
    /// tensors, and its recurrent layers make FP32 states: keep those layers in FP32 with a [`Group`],
    /// and cast around them.
    ///
    /// # Errors
    /// If a setting is out of range, a group matches nothing, the device lacks the precision or the
    /// kernels, or there is nothing to train.
    pub fn init<M: Module>(&self, module: M) -> Result<(M, Lowbit), Error> {
        self.init_parallel(module, Parallel::default())
    }

    /// The same for one of several processes, which take every step together: one decision on
    /// overflow, one gradient norm and one loss scale hold for all.
    ///
    /// # Errors
    /// As for [`init`](Self::init), or if a split does not fit its parameter.
    pub fn init_parallel<M: Module>(
        &self,
        module: M,
        parallel: Parallel,
    ) -> Result<(M, Lowbit), Error> {
        self.validate()?;
        // This settles any running statistics that a forward pass has left pending in the old type.
        drop(module.valid());
        let mut census = Census::default();
        module.visit(&mut census);
        let found = census.conflict.map_or(Ok(census.found), Err)?;
        let Some(example) = found.iter().find(|found| found.trainable) else {
            return Err(Error::NoGradients);
        };
        let is_empty = |group| !found.iter().any(|found| found.is_in(group));
        if let Some(index) = self.groups.iter().position(is_empty) {
            return Err(Error::EmptyGroup { index, example: example.paths[0].clone() });
        }

        check_splits(&parallel, &found)?;

        let (mut slots, statistics) = (BTreeMap::new(), layers_with_statistics(&module));
        for found in &found {
            let path = &found.paths[0];
            if let Some(slot) = self.slot(found, &parallel, statistics.contains(layer(path)))?
                && slots.insert(path.clone(), slot).is_some()
            {
                return Err(Error::parameter(path, "shares its path with another"));
            }
        }
        if self.weights == WeightFormat::Int8
            && !found.iter().any(|it| it.trainable && it.is_weight)
        {
            let problem = "`WeightFormat::Int8` is for the layers of `burn_lowbit::nn`, and the module trains none";
            return Err(Error::Misuse(problem.into()));
        }
        let is_among_fp16 = |slot: &Slot| slot.narrowed.unwrap_or(slot.layout).dtype == DType::F16;
        let default_scale = match slots.values().any(is_among_fp16) {
            true => LossScalerConfig::new(),
            false => LossScalerConfig::fixed(1.0),
        };
        let scaler = self.loss_scale.unwrap_or(default_scale).init()?;
        let mut adopt = Adopt { slots: &mut slots, codes: CodesById::new() };
        let module = put_codes(map_once(module, &mut adopt), &adopt.codes);
        let (config, monitor) = (self.clone(), Default::default());
        Ok((
            module,
            Lowbit {
                config,
                scaler,
                slots,
                updates: 0,
                skips_in_a_row: 0,
                last_norm: None,
                monitor,
                parallel,
            },
        ))
    }

    /// None for a frozen parameter that is not ours to convert, such as a quantised one.
    fn slot(
        &self,
        found: &Found,
        parallel: &Parallel,
        is_among_statistics: bool,
    ) -> Result<Option<Slot>, Error> {
        let (path, len) = (&found.paths[0], found.shape.iter().product());
        if found.container == FROZEN_CONTAINER {
            return Ok(None);
        }
        if !WeightFormat::Master.suits(found.dtype) {
            let problem = format!("is {:?}, and only FP32, FP16 and BF16 are trained", found.dtype);
            return if found.trainable { Err(Error::parameter(path, problem)) } else { Ok(None) };
        }
        // It is for its rows' very unequal second moments, which marginals keep in 32 bits anyway.
        let is_stable = found.is_stable_embedding && self.second_moment == SecondMoment::Full;
        let state = if is_stable { StateFormat::Float32 } else { self.state };
        let (split, shards) = (parallel.splits.get(path), parallel.tensor_group.size());
        let whole = split.map_or(found.shape.clone(), |split| split.shard_shape(&found.shape, 1));
        let is_table = found.container.contains("Embedding") || path.contains("embed");
        let rule = if is_table { self.rule.for_non_matrices() } else { self.rule };
        let may_be_coded = found.is_weight && found.trainable;
        let settle = |precision| {
            self.settle(&whole, may_be_coded, rule, precision, state, |it| found.is_in(it))
        };
        let settled @ Settled { rule, lr_scale, fused_rows, .. } = settle(self.precision)?;
        let needs_whole_matrix = settled.needs_whole_matrix();
        if found.is_coded && settled.layout.weights != WeightFormat::Int8 {
            return Err(Error::parameter(
                path,
                "is stored as codes, which only `WeightFormat::Int8` trains",
            ));
        }
        if needs_whole_matrix && split.is_some() && shards > 1 {
            let problem = "is split among ranks, and its update needs the whole matrix";
            return Err(Error::parameter(path, problem));
        }
        if let Some(runs) = fused_rows.filter(|&runs| found.trainable && !fits_rows(runs, whole[0]))
        {
            let problem = format!("has {} rows, which are no whole turns of {runs:?}", whole[0]);
            return Err(Error::parameter(path, problem));
        }
        let shard = parallel.shard(len, self.block_size).filter(|_| !needs_whole_matrix);
        let own = |whole: Layout| {
            let suited = split
                .filter(|_| !whole.is_by_rows())
                .map(|it| suit_shards(whole, it, &found.shape, parallel.most_shards));
            Layout { len: shard.map_or(len, Shard::len), ..suited.unwrap_or(whole) }
        };
        let converted = own(settled.layout);
        // Statistics that were loaded in 16 bits have state to match, and a model that expects them.
        let stays_wide = is_among_statistics && found.dtype != converted.dtype;
        let layout = if stays_wide { own(settle(Precision::Fp32)?.layout) } else { converted };
        let Layout { dtype, weights, .. } = layout;
        if !has_kernels(&found.device) {
            return Err(Error::UnsupportedDevice(format!("{:?}", found.device)));
        }
        if !supports_dtype(&found.device, dtype) {
            return Err(Error::UnsupportedType(dtype));
        }
        if !weights.suits(dtype) {
            let problem = format!("is {dtype:?}, and {weights} weights are for BF16 only");
            return Err(Error::parameter(path, problem));
        }
        Ok(Some(Slot {
            shape: found.shape.clone(),
            layout,
            narrowed: Some(converted).filter(|converted| converted.dtype != layout.dtype),
            split: split.filter(|_| shards > 1).cloned(),
            shard,
            kept_whole: needs_whole_matrix.then_some(found.id),
            is_table,
            device: found.device.clone(),
            rule,
            lr_scale,
            fused_rows,
            key: path.bytes().fold(RandomKey::new(self.seed), |key, byte| key.child(byte.into())),
            updates: 0,
            state: None,
        }))
    }
}

fn fits_rows(runs: [usize; 3], rows: usize) -> bool {
    let turn = runs.into_iter().fold(0, usize::saturating_add);
    turn > 0 && rows.is_multiple_of(turn)
}

fn check_splits(parallel: &Parallel, found: &[Found]) -> Result<(), Error> {
    let (shards, most) = (parallel.tensor_group.size(), parallel.most_shards);
    if most == 0 || !most.is_multiple_of(shards) {
        return Err(Error::Misuse(format!(
            "`most_shards` is {most}, and there are {shards} shards"
        )));
    }
    for (path, split) in &parallel.splits {
        let Some(Found { shape, .. }) = found.iter().find(|found| found.paths[0] == *path) else {
            return Err(Error::parameter(path, "has a split, and is not in the module"));
        };
        if split.axis >= shape.len()
            || !split.divides(most)
            || split.shard_shape(shape, shards) != *shape
        {
            let problem = format!(
                "is {shape:?}, which is not one of {shards} shards of {split:?}, or that has no {most}"
            );
            return Err(Error::parameter(path, problem));
        }
    }
    Ok(())
}

/// A float parameter, with every place where it stands.
struct Found {
    id: ParamId,
    paths: Vec<String>,
    shape: Vec<usize>,
    dtype: DType,
    device: Device,
    trainable: bool,
    is_stable_embedding: bool,
    /// Whether it is a [`Weight`](crate::nn::Weight)'s.
    is_weight: bool,
    /// Whether it is trained, and stands in for codes. `shape` is then theirs.
    is_coded: bool,
    /// Burn's name for the struct that it first stands in.
    container: String,
}

impl Found {
    fn is_in(&self, group: &Group) -> bool {
        self.paths.iter().any(|path| group.parameters.matches(&self.id, Some(path)))
    }
}

#[derive(Default)]
struct Census {
    /// Each level's field, and Burn's name for what it is a field of.
    levels: Vec<(String, String)>,
    found: Vec<Found>,
    indices: HashMap<ParamId, usize>,
    /// The index of the one that was seen last.
    last: usize,
    conflict: Option<Error>,
}

impl ModuleVisitor for Census {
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
            if owner.trainable {
                (owner.is_coded, owner.shape[0]) = (true, param.dims()[0]);
            }
            return;
        }
        let container = self.levels.last().map_or("", |(_, container)| container);
        let index = *self.indices.entry(param.id).or_insert(self.found.len());
        if index == self.found.len() {
            self.found.push(Found {
                id: param.id,
                paths: Vec::new(),
                shape: param.dims().to_vec(),
                dtype: param.dtype(),
                device: param.device().inner(),
                trainable: param.is_require_grad(),
                is_stable_embedding: false,
                is_weight: false,
                is_coded: false,
                container: container.to_owned(),
            });
        }
        let names: Vec<&str> = self.levels.iter().map(|(name, _)| name.as_str()).collect();
        let (found, path) = (&mut self.found[index], names.join("."));
        self.last = index;
        let has_shape = found.is_coded || found.shape == param.dims();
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

/// Converts the parameters, and gives the trainable ones their state.
struct Adopt<'a> {
    slots: &'a mut BTreeMap<String, Slot>,
    /// Of the weights that it has turned into INT8.
    codes: CodesById,
}

impl ParameterMapper for Adopt<'_> {
    fn map<const D: usize>(&mut self, path: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(slot) = self.slots.get_mut(path) else {
            return param;
        };
        let (id, trainable) = (param.id, param.is_require_grad());
        replace_value(param, |value| {
            if slot.layout.len == 0 {
                return value.cast(slot.layout.dtype);
            }
            if slot.layout.weights == WeightFormat::Int8 {
                let (device, mut row) = (value.device(), value.dims());
                slot.state = Some(match std::mem::replace(&mut row[0], 1) {
                    1 => ParameterState::of_int8(slot.layout, &device),
                    _ => {
                        let value = Tensor::from_dispatch(value.into_dispatch());
                        let (codes, state) = ParameterState::quantizing(slot.layout, value);
                        self.codes.insert(id, codes);
                        state
                    }
                });
                return Tensor::zeros(row, (&device, slot.layout.dtype));
            }
            slot.state = trainable.then(|| match slot.shard {
                Some(shard) => ParameterState::new(slot.layout, &shard.cut(value.clone())),
                None => ParameterState::new(slot.layout, &value),
            });
            convert(value, slot.layout.dtype)
        })
    }
}
