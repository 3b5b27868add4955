//! From the cluster that a config was written for to the ranks that there are.

use regex::bytes::RegexBuilder;

use crate::keys::unsupported;
use crate::reader::{MAX_SIZE, Reader};
use crate::{
    Batch, Error, Frozen, Model, Optimizer, Parallel, Partition, SecondMoment, Storage, Update,
};

/// What a config asks for. Each width is at least 1.
pub(super) struct Parallelism {
    pipe: u64,
    pub(super) model: u64,
    pub(super) data: u64,
    pub(super) zero_stage: u64,
    started: u64,
    is_data_given: bool,
}

impl Parallelism {
    pub(super) fn read(keys: &mut Reader) -> Result<Self, Error> {
        let started = keys.config.ranks.map_or(1, |ranks| u64::from(ranks.get()));
        let pipe = keys.whole("pipe_parallel_size", 0..=MAX_SIZE)?.unwrap_or(1).max(1);
        let model = keys.whole("model_parallel_size", 0..=MAX_SIZE)?.unwrap_or(1).max(1);
        let (replica, gpus) = (pipe * model, keys.whole("global_num_gpus", 1..=MAX_SIZE)?);
        let data = match gpus {
            Some(gpus) if !gpus.is_multiple_of(replica) => {
                let problem = format!(
                    "{gpus} is not a multiple of `pipe_parallel_size` x `model_parallel_size` \
                     = {pipe} x {model}"
                );
                let causes = ["pipe_parallel_size", "model_parallel_size"];
                return Err(keys.error_after(&causes, "global_num_gpus", problem));
            }
            Some(gpus) => gpus / replica,
            None => keys.config.batch_ranks.unwrap_or(started / replica).clamp(1, MAX_SIZE),
        };
        let zero_stage = keys.whole("zero_optimization.stage", 0..=3)?.unwrap_or(0);
        Ok(Self { pipe, model, data, zero_stage, started, is_data_given: gpus.is_some() })
    }

    /// Lays the run out, and cuts its micro batches smaller if the replicas cannot share them as they
    /// are. The notes say where that is not what the config asks for.
    pub(super) fn lay_out(
        &self,
        keys: &mut Reader,
        (model, optimizer, frozen): (&Model, &Optimizer, Option<&Frozen>),
        batch: &mut Batch,
        notes: &mut Vec<String>,
    ) -> Result<Parallel, Error> {
        let (most_shards, unsplit) = self.most_shards(model, why_unsplit(optimizer, frozen));
        let shards = gcd(most_shards, self.started as usize);
        let (pipeline, unchained) = self.pipeline(self.started as usize / shards, model, optimizer);
        let replicas = self.started as usize / shards / pipeline;
        let partition = keys.effective_if(pipeline > 1, partition)?;
        let is_shared = self.started > 1;
        let backends = [("nccl", true), ("mpi", false), ("gloo", false)];
        let parallel = keys.effective_if(is_shared, |keys| -> Result<_, Error> {
            // DeepSpeed's configs may leave it at `auto`, which is no reason to stop a process alone.
            let bucket = keys.count("zero_optimization.reduce_bucket_size");
            let bucket = if is_shared { bucket? } else { None };
            Ok(Parallel {
                replicas,
                pipeline,
                partition,
                shards,
                most_shards,
                zero_stage: self.zero_stage as u8,
                batch_ranks: self.data,
                bucket_len: bucket.map(|len| len.min(MAX_SIZE) as usize),
                nccl: keys.choice("distributed_backend", &backends)?.unwrap_or(true),
                fp32_sums: keys.flag("fp32_allreduce")?,
            })
        })?;
        notes.extend(self.note(&parallel, [unchained, unsplit]));
        notes.extend(self.share(keys, batch, replicas)?);
        Ok(parallel)
    }

    /// With what keeps it under `model_parallel_size`, if anything does.
    fn most_shards(&self, model: &Model, unsplit: Option<&str>) -> (usize, Option<String>) {
        let (asked, mut extents) = (self.model as usize, vec![(model.intermediate, "MLP columns")]);
        if model.splits_attention() {
            extents.splice(..0, [(model.heads, "heads"), (model.kv_heads, "heads of keys")]);
        }
        if let Some(why) = unsplit {
            return (1, Some(why.to_owned()));
        }
        let uneven = extents.iter().find(|(extent, _)| !extent.is_multiple_of(asked));
        let limit = uneven.map(|(extent, name)| format!("{extent} {name} do not divide evenly"));
        (extents.iter().fold(asked, |shards, &(extent, _)| gcd(shards, extent)), limit)
    }

    /// How many of `ranks` follow one another, with what keeps that down besides their number.
    fn pipeline(
        &self,
        ranks: usize,
        model: &Model,
        optimizer: &Optimizer,
    ) -> (usize, Option<String>) {
        let most = gcd(self.pipe as usize, ranks);
        if optimizer.update == Update::InBackward {
            return (
                1,
                Some("an update in the backward pass takes all micro batches at once".to_owned()),
            );
        }
        let fitting = (1..=most.min(model.layers)).rfind(|&it| most.is_multiple_of(it));
        (fitting.unwrap_or(1), (most > model.layers).then(|| "each needs a block".to_owned()))
    }

    fn note(&self, parallel: &Parallel, limits: [Option<String>; 2]) -> Option<String> {
        let Self { pipe, model, data, zero_stage, started, .. } = *self;
        let [unchained, limit] = limits
            .map(|it| it.filter(|_| started > 1).map_or(String::new(), |why| format!("; {why}")));
        let source = if self.is_data_given { "`global_num_gpus`" } else { "as the run began" };
        let asked: Vec<_> = [
            (pipe > parallel.pipeline as u64)
                .then(|| format!("{pipe} pipeline stages (`pipe_parallel_size`{unchained})")),
            (model > parallel.shards as u64)
                .then(|| format!("{model} model-parallel ranks (`model_parallel_size`{limit})")),
            (data > parallel.replicas as u64)
                .then(|| format!("{data} data-parallel ranks ({source}), taken in turn")),
            (zero_stage > 0 && parallel.replicas == 1)
                .then(|| format!("ZeRO stage {zero_stage} (`zero_optimization.stage`)")),
        ]
        .into_iter()
        .flatten()
        .collect();
        let who =
            if started > 1 { format!("{started} ranks run") } else { "one device runs".into() };
        (!asked.is_empty()).then(|| format!("{who} the same maths as {}", asked.join("; ")))
    }

    fn share(
        &self,
        keys: &Reader,
        batch: &mut Batch,
        replicas: usize,
    ) -> Result<Option<String>, Error> {
        let cuts = replicas / gcd(replicas, batch.accumulation);
        if !batch.micro.is_multiple_of(cuts) {
            let key = if keys.config.is_set("train_batch_size") {
                "train_batch_size"
            } else if self.is_data_given || keys.config.batch_ranks.is_some() {
                "global_num_gpus"
            } else {
                "gradient_accumulation_steps"
            };
            let problem = format!(
                "{replicas} data-parallel ranks cannot share a step of {} samples equally; change \
                 this, or start another number of ranks",
                batch.global()
            );
            return Err(keys.error(key, problem));
        }
        (batch.micro, batch.accumulation) = (batch.micro / cuts, batch.accumulation * cuts);
        Ok((cuts > 1).then(|| {
            format!(
                "micro batches are cut to a size of {}, so that {replicas} ranks can share a step",
                batch.micro
            )
        }))
    }
}

/// What keeps a model from being split, however its sizes divide.
fn why_unsplit(optimizer: &Optimizer, frozen: Option<&Frozen>) -> Option<&'static str> {
    if frozen.is_some_and(|frozen| frozen.base == Storage::Nf4) {
        return Some("NF4's scales go by whole matrices");
    }
    if optimizer.has_int8_weights() || optimizer.second_moment == SecondMoment::Factored {
        return Some("INT8 weights and factored moments take whole matrices");
    }
    optimizer.rules().any(|rule| rule.needs_whole_matrix()).then_some("Muon takes whole matrices")
}

/// `type:` counts the layers whose classes in GPT-NeoX a pattern matches. Blocks count in any case.
fn partition(keys: &mut Reader) -> Result<Partition, Error> {
    let partition = keys.convert("pipe_partition_method", |value| {
        let text = value.as_str().unwrap_or_default();
        let pattern = match &*text.to_ascii_lowercase() {
            "work" => return Ok(Partition::Work),
            "parameters" => return Ok(Partition::Parameters),
            "uniform" => return Ok(Partition::Layers([true; 2])),
            lower if lower.starts_with("type:") => &text["type:".len()..],
            _ => {
                return Err(unsupported(value, &["work", "parameters", "uniform", "type:PATTERN"]));
            }
        };
        let pattern = RegexBuilder::new(pattern).case_insensitive(true).unicode(false).build();
        let pattern = pattern.map_err(|_| "what follows `type:` is no regular expression")?;
        let ends = ["EmbeddingPipe", "ParallelLinearPipe"];
        Ok(Partition::Layers(ends.map(|class| pattern.is_match(class.as_bytes()))))
    });
    Ok(partition?.unwrap_or_default())
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
