//! A run's processes, and how they stay in step.
//!
//! Every rank takes the same path through a run. What only some can see, such as a signal or a file
//! that cannot be read, is made known to all before the next collective.

use std::sync::Arc;

use burn::tensor::Device;
use burn_lowbit::parallel::{Alone, Pipeline, Ranks};
use lowbit_ranks::{World, over_nccl};
use neox_config::Run;
use neox_device::DeviceChoice;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;

#[derive(Clone, Debug)]
pub(crate) struct ProcessGroups {
    pub all: Arc<dyn Ranks>,
    /// Those with the same shard of the model as this one.
    pub replicas: Arc<dyn Ranks>,
    /// Those with the same samples and stages.
    pub tensor_group: Arc<dyn Ranks>,
    pub pipeline: Pipeline,
}

impl ProcessGroups {
    /// Before it has a layout, it can only agree on things.
    pub fn of(world: &World) -> Self {
        let (replicas, tensor_group) = (Arc::new(Alone), Arc::new(Alone));
        Self { all: world.ranks(), replicas, tensor_group, pipeline: Pipeline::default() }
    }

    /// Forms its groups, and returns a line for the user if it has several ranks. This one is one
    /// of `sharers` on its device.
    pub fn lay_out(
        &mut self,
        world: &World,
        (run, vocab): (&Run, usize),
        (choice, device): (DeviceChoice, &Device),
        sharers: usize,
    ) -> Option<String> {
        let (rank, size, layout) = (self.all.rank(), self.all.size(), run.parallel);
        if size == 1 {
            return None;
        }
        let in_stage = layout.replicas * layout.shards;
        let (stage, place) = (rank / in_stage, rank % in_stage);
        self.replicas = world.group(stage * layout.shards + rank % layout.shards);
        self.tensor_group = world.group(rank / layout.shards);
        if layout.pipeline > 1 {
            let (ranks, stages) =
                (world.group(place), run.pipeline_stages(vocab).swap_remove(stage));
            self.pipeline = Pipeline::new(ranks, stages, |it| world.group(it * in_stage + place));
        }
        let wants_nccl = self.any(layout.nccl && matches!(choice, DeviceChoice::Cuda(_)));
        let nccl = wants_nccl.then(|| match self.any(sharers > 1) {
            true => Err("it needs a card for each rank".to_owned()),
            false => self.take_up_nccl(device, layout.fp32_sums),
        });
        let backend = match nccl {
            None => "MPI".to_owned(),
            Some(Ok(())) => "NCCL".to_owned(),
            Some(Err(why)) => format!("MPI through the host, which is slower than NCCL ({why})"),
        };
        let machines = self.all.sum_numbers(&[f64::from(world.neighbours().rank() == 0)])[0];
        let threads = match choice {
            DeviceChoice::Cpu => format!("; threads in each: {}", rayon::current_num_threads()),
            _ => String::new(),
        };
        Some(format!(
            "{size} ranks on {machines} {}: {layout}, over {backend}{threads}",
            if machines > 1.0 { "machines" } else { "machine" },
        ))
    }

    /// For all groups or for none.
    fn take_up_nccl(&mut self, device: &Device, in_fp32: bool) -> Result<(), String> {
        let mut new = self.clone();
        for group in
            [&mut new.replicas, &mut new.tensor_group].into_iter().chain(new.pipeline.links_mut())
        {
            let host = group.clone();
            let joined = if host.size() > 1 { over_nccl(host, device, in_fp32) } else { Ok(host) };
            let mut obstacles = self.gather(&joined.as_ref().err().cloned()).into_iter().flatten();
            *group = obstacles.next().map_or(joined, Err)?;
        }
        *self = new;
        Ok(())
    }

    /// Whether this is the rank that logs and saves.
    pub fn leads(&self) -> bool {
        self.all.rank() == 0
    }

    /// Every rank's `value`.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Vec<T> {
        let all = self.all.exchange(serde_json::to_vec(value).expect("it is plain data"));
        all.iter().map(|it| serde_json::from_slice(it).expect("the ranks are in step")).collect()
    }

    /// The sums of `numbers` that only the ranks which run the head have, over all samples.
    pub fn sum_of_heads(&self, numbers: &[f64]) -> Vec<f64> {
        self.pipeline.ranks.sum_numbers(&self.replicas.sum_numbers(numbers))
    }

    pub fn any(&self, flag: bool) -> bool {
        self.gather(&flag).contains(&true)
    }

    /// Fails on every rank, and for one reason, if `outcome` has failed on any.
    pub fn agree<T>(&self, outcome: Result<T, impl Into<Error>>) -> Result<T, Error> {
        let outcome = outcome.map_err(Into::into);
        let told =
            |error: &Error| (error.to_string(), error.is_bad_input(), error.spares_the_model());
        let mut faults = self.gather(&outcome.as_ref().err().map(told)).into_iter().enumerate();
        match faults.find_map(|(rank, fault)| Some((rank, fault?))) {
            Some((rank, (problem, is_bad_input, spares_the_model))) if rank != self.all.rank() => {
                Err(Error::Rank { rank, problem, is_bad_input, spares_the_model })
            }
            _ => outcome,
        }
    }

    /// Has the leader `work` before the others do, so that they find its downloads and its cache.
    pub fn leader_first<T>(&self, work: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
        let first = self.agree(self.leads().then(&work).transpose())?;
        self.agree(first.map_or_else(work, Ok))
    }

    /// Refuses ranks that do not all find the same `value` for `what`.
    pub fn check_same(&self, what: &str, value: String) -> Result<(), Error> {
        let all = self.gather(&value);
        let Some(rank) = all.iter().position(|other| *other != all[0]) else {
            return Ok(());
        };
        let problem = format!(
            "it does not find the same {what} as rank 0; every machine needs the same files at the \
             same paths, and the run's folder on a shared disk"
        );
        Err(Error::Rank { rank, problem, is_bad_input: true, spares_the_model: false })
    }
}
