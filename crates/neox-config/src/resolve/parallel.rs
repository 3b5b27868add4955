//! From the cluster that a config was written for to the ranks that there are.

use crate::reader::{MAX_SIZE, Reader};
use crate::{Batch, Error, Model, Optimizer, Parallel, SecondMoment};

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
        (model, unsplit): (&Model, Option<&str>),
        batch: &mut Batch,
        notes: &mut Vec<String>,
    ) -> Result<Parallel, Error> {
        let (most_shards, limit) = self.most_shards(model, unsplit);
        let shards = gcd(most_shards, self.started as usize);
        let replicas = self.started as usize / shards;
        let is_shared = self.started > 1;
        let backends = [("nccl", true), ("mpi", false), ("gloo", false)];
        let parallel = keys.effective_if(is_shared, |keys| -> Result<_, Error> {
            // DeepSpeed's configs may leave it at `auto`, which is no reason to stop a process alone.
            let bucket = keys.count("zero_optimization.reduce_bucket_size");
            let bucket = if is_shared { bucket? } else { None };
            Ok(Parallel {
                replicas,
                shards,
                most_shards,
                zero_stage: self.zero_stage.min(2) as u8,
                batch_ranks: self.data,
                bucket_len: bucket.map(|len| len.min(MAX_SIZE) as usize),
                nccl: keys.choice("distributed_backend", &backends)?.unwrap_or(true),
                fp32_sums: keys.flag("fp32_allreduce")?,
            })
        })?;
        notes.extend(self.note(&parallel, limit));
        notes.extend(self.share(keys, batch, replicas)?);
        Ok(parallel)
    }

    /// With what keeps it under `model_parallel_size`, if anything does.
    fn most_shards(&self, model: &Model, unsplit: Option<&str>) -> (usize, Option<String>) {
        let extents = [
            (model.heads, "heads"),
            (model.kv_heads, "heads of keys"),
            (model.intermediate, "MLP columns"),
            (model.vocab_multiple, "embedding rows"),
        ];
        let asked = self.model as usize;
        if let Some(why) = unsplit {
            (1, Some(why.to_owned()))
        } else if model.qk_norm {
            (1, Some("`use_qk_layernorm` takes all heads together".to_owned()))
        } else {
            let uneven = extents.iter().find(|(extent, _)| !extent.is_multiple_of(asked));
            let limit =
                uneven.map(|(extent, name)| format!("{extent} {name} do not divide evenly"));
            (extents.iter().fold(asked, |shards, &(extent, _)| gcd(shards, extent)), limit)
        }
    }

    fn note(&self, parallel: &Parallel, limit: Option<String>) -> Option<String> {
        let Self { pipe, model, data, zero_stage, started, .. } = *self;
        let limit = limit.filter(|_| started > 1).map_or(String::new(), |why| format!("; {why}"));
        let source = if self.is_data_given { "`global_num_gpus`" } else { "as the run began" };
        let is_sharded = parallel.replicas > 1 && zero_stage <= 2;
        let asked: Vec<_> = [
            (pipe > 1).then(|| format!("{pipe} pipeline stages (`pipe_parallel_size`)")),
            (model > parallel.shards as u64)
                .then(|| format!("{model} model-parallel ranks (`model_parallel_size`{limit})")),
            (data > parallel.replicas as u64)
                .then(|| format!("{data} data-parallel ranks ({source}), taken in turn")),
            (zero_stage > 0 && !is_sharded)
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
pub(super) fn why_unsplit(optimizer: &Optimizer, is_frozen: bool) -> Option<&'static str> {
    if is_frozen {
        return Some("a model under LoRA is not split");
    }
    if optimizer.has_int8_weights() || optimizer.second_moment == SecondMoment::Factored {
        return Some("INT8 weights and factored moments take whole matrices");
    }
    optimizer.rules().any(|rule| rule.needs_whole_matrix()).then_some("Muon takes whole matrices")
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
