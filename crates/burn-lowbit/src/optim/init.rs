//! From a config and a module to each parameter's settings.

use std::collections::BTreeMap;

use burn::module::Module;
use burn::tensor::DType;
use lowbit_kernels::{Layout, RandomKey, has_kernels, supports_dtype};
use lowbit_spec::{LossScalerConfig, SecondMoment, StateFormat, WeightFormat};

use super::adopt::adopt;
use super::census::{Found, census};
use super::config::Settled;
use super::slot::Slot;
use super::statistics::{layer, layers_with_statistics};
use super::{Lowbit, LowbitConfig, Precision};
use crate::Error;
use crate::nn::FROZEN_CONTAINER;
use crate::parallel::{Parallel, Shard, suit_shards};

impl LowbitConfig {
    /// Converts `module` to the chosen precision, and makes the optimizer for it.
    ///
    /// The module must be on an autodiff device, and its starting weights loaded. Frozen parameters
    /// are converted too, and get no state. All other state is allocated here. Parameters that share
    /// an id must be clones of one another.
    ///
    /// A layer with running statistics, such as `BatchNorm`, stays in FP32 unless a [`Group`](super::Group) gives it
    /// a precision. Cast its input to the type of its parameters, and its output back.
    ///
    /// Only parameters are converted. Burn's `PositionalEncoding` and `RotaryEncoding` hold plain FP32
    /// tensors, and its recurrent layers make FP32 states: keep those layers in FP32 with a [`Group`](super::Group),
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
    /// If it [parks](Parallel::park) the weights, only an [`Executor`](crate::pass::Executor) can run the
    /// module that comes back.
    ///
    /// # Errors
    /// As for [`init`](Self::init), if a split does not fit its parameter, or if a file to offload to fails.
    pub fn init_parallel<M: Module>(
        &self,
        module: M,
        parallel: Parallel,
    ) -> Result<(M, Lowbit), Error> {
        self.validate()?;
        // This settles any running statistics that a forward pass has left pending in the old type.
        drop(module.valid());
        let found = census(&module, &parallel)?;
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
        let module = adopt(module, &mut slots, &parallel);
        parallel.offload.check()?;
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
        if found.has_codes && found.trainable && settled.layout.weights != WeightFormat::Int8 {
            return Err(Error::parameter(
                path,
                "is stored as codes, which only `WeightFormat::Int8` trains",
            ));
        }
        if needs_whole_matrix && found.trainable && split.is_some() && shards > 1 {
            let problem = "is split among ranks, and its update needs the whole matrix";
            return Err(Error::parameter(path, problem));
        }
        if let Some(runs) = fused_rows.filter(|&runs| found.trainable && !fits_rows(runs, whole[0]))
        {
            let problem = format!("has {} rows, which are no whole turns of {runs:?}", whole[0]);
            return Err(Error::parameter(path, problem));
        }
        let shard = parallel.shard(len, self.block_size);
        let shard = shard.filter(|_| !needs_whole_matrix || parallel.parks_weights());
        let own = |whole: Layout| {
            let suited = split
                .filter(|_| !whole.is_by_rows())
                .map(|it| suit_shards(whole, it, &found.shape, parallel.most_shards));
            let len = shard.filter(|_| !needs_whole_matrix).map_or(len, Shard::len);
            Layout { len, ..suited.unwrap_or(whole) }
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
            id: found.id,
            shape: found.shape.clone(),
            layout,
            narrowed: Some(converted).filter(|converted| converted.dtype != layout.dtype),
            split: split.filter(|_| shards > 1).cloned(),
            shard,
            unsuited: split.map(|_| settled.layout).filter(|it| !it.is_by_rows()),
            needs_whole_matrix,
            holders: found.holders,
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
        let Some(Found { shape, has_codes, .. }) =
            found.iter().find(|found| found.paths[0] == *path)
        else {
            return Err(Error::parameter(path, "has a split, and is not in the module"));
        };
        if split.axis >= shape.len()
            || !split.divides(most)
            || !has_codes && split.shard_shape(shape, shards) != *shape
        {
            let problem = format!(
                "is {shape:?}, which is not one of {shards} shards of {split:?}, or that has no {most}"
            );
            return Err(Error::parameter(path, problem));
        }
    }
    Ok(())
}
