//! Ways to lay a run out over its ranks, its host and a disk. None changes its maths.

use neox_config::{Error, Place, Recomputation, Run};

use crate::advice::Changes;
use crate::fit::leaves_room;
use crate::state::State;
use crate::{Advice, Advisor, Plan};

/// The arithmetic that a device is taken to do while it sends a byte: 100 TFLOP/s, and 100 Gbit/s.
const OPERATIONS_PER_BYTE: f64 = 8000.0;
/// Ranks that share a stage talk in every layer, and so must share a machine.
const MOST_SHARDS: usize = 8;
const MOST_STAGES: usize = 64;

/// The devices of `offload_optimizer` and `offload_param`, with their words. The first that any layout fits
/// with is taken.
const OFFLOADS: [(&[&str], &str); 4] = [
    (&[], ""),
    (&["cpu"], "the optimizer offloaded"),
    (&["cpu", "cpu"], "the optimizer and the weights offloaded"),
    (&["nvme", "nvme"], "the optimizer and the weights offloaded"),
];

impl Advisor<'_> {
    /// Of the layouts that stay within `limit` bytes and offload least, the one that should be fastest,
    /// with room to spare if any has that.
    pub(crate) fn by_layout(&self, limit: u64) -> Result<Option<Advice>, Error> {
        for (devices, words) in OFFLOADS {
            let mut offload = vec![(String::new(), words.to_owned())];
            for (block, &device) in ["offload_optimizer", "offload_param"].iter().zip(devices) {
                let set =
                    |setting: &str| (format!("zero_optimization.{block}.{setting}"), String::new());
                offload.push(set(&format!("device={device}")));
                offload.extend((device == "nvme").then(|| set("nvme_path=offload")));
            }
            let mut fitting = Vec::new();
            for division in self.divisions() {
                fitting.extend(self.try_layout([division, offload.clone()].concat(), limit)?);
            }
            let is_tight = |advice: &Advice| !leaves_room(advice.peak_bytes, limit);
            let best = fitting
                .into_iter()
                .min_by(|a, b| is_tight(&a.1).cmp(&is_tight(&b.1)).then(a.0.total_cmp(&b.0)));
            if let Some((_, advice)) = best {
                return Ok(Some(advice));
            }
        }
        Ok(None)
    }

    /// The ways to divide the model among its ranks.
    fn divisions(&self) -> Vec<Changes> {
        let (ranks, own) = (self.run.parallel.ranks(), self.run.parallel);
        let factors =
            |of: usize, most: usize| (1..=most.min(of)).filter(move |&it| of.is_multiple_of(it));
        let mut all = vec![Changes::new()];
        for shards in factors(ranks, MOST_SHARDS).filter(|_| ranks > 1) {
            for pipeline in factors(ranks / shards, MOST_STAGES) {
                // The batch arithmetic keeps its data-parallel ranks, and so the global batch.
                let gpus = own.batch_ranks * (pipeline * shards) as u64;
                let sizes = [
                    ("pipe_parallel_size", pipeline as u64),
                    ("model_parallel_size", shards as u64),
                    ("global_num_gpus", gpus),
                ];
                let sizes =
                    sizes.into_iter().filter(|_| (pipeline, shards) != (own.pipeline, own.shards));
                let sizes: Changes =
                    sizes.map(|(key, size)| (format!("{key}={size}"), String::new())).collect();
                all.extend((1..=3).take(if pipeline * shards < ranks { 3 } else { 1 }).map(
                    |stage| {
                        let stage = (format!("zero_optimization.stage={stage}"), String::new());
                        sizes.iter().cloned().chain([stage]).collect()
                    },
                ));
            }
        }
        all
    }

    /// The ways in which these `changes` fit, each after the time that a step should then take.
    fn try_layout(&self, mut changes: Changes, limit: u64) -> Result<Vec<(f64, Advice)>, Error> {
        let settings: Vec<_> =
            changes.iter().map(|(setting, _)| setting).filter(|it| !it.is_empty()).collect();
        // Its replicas may not be able to share a step.
        let Ok(run) = self.config.with_settings(&settings)?.run() else { return Ok(Vec::new()) };
        let vocab = run.model.padded_vocab(self.vocab);
        let is_new = (run.parallel.to_string(), &run.offload)
            != (self.run.parallel.to_string(), &self.run.offload);
        let is_idle = self.device.uses_host_memory() && run.offload.state == Place::Host;
        let Some(state) = State::new(&run, vocab).ok().filter(|_| is_new && !is_idle) else {
            return Ok(Vec::new());
        };
        if run.parallel.ranks() > 1 {
            changes.insert(0, (String::new(), run.parallel.to_string()));
        }
        let all = Recomputation { layers: run.model.layers, group: 1 };
        let fitting = [run.recomputation, all].into_iter().filter_map(|recomputation| {
            let mut run = Run { recomputation, ..run.clone() };
            let (micro, peak_bytes) = Advisor { vocab, ..*self }.best_batch(&run, &state, limit)?;
            let mut advice = self.advice(&run, micro, peak_bytes, &changes);
            (run.batch.accumulation, run.batch.micro) = (run.batch.global() / micro, micro);
            let plan = Plan::with_state(&run, &state, vocab, self.device);
            advice.changes.extend(plan.offloaded().map(|it| format!(": {it}")));
            Some((time(&run, &plan), advice))
        });
        Ok(fitting.collect())
    }
}

/// In operations, with the turns in which a pipeline fills and drains, and nothing overlapped.
fn time(run: &Run, plan: &Plan) -> f64 {
    let tokens = run.batch.global() as f64 * run.batch.seq_length as f64;
    let work = 2.0 * run.passes() * plan.parameters as f64 * tokens / run.parallel.ranks() as f64;
    work * run.pipeline_stretch() + OPERATIONS_PER_BYTE * plan.traffic.total() as f64
}
