//! The processes that `mpirun` or `srun` started, as groups of [`Ranks`].
//!
//! ```
//! let world = lowbit_ranks::World::join()?;
//! let ranks = world.ranks();
//! assert_eq!(ranks.sum_numbers(&[1.0]), [ranks.size() as f64]);
//! world.leave(None);
//! # Ok::<(), lowbit_ranks::Error>(())
//! ```
//!
//! # Features
//! - `mpi`: without it, a process can only be alone.

mod error;
#[cfg(feature = "mpi")]
mod mpi;

use std::sync::Arc;
use std::time::Duration;

use error::TORCH_COUNT;
pub use error::{Error, Fault};
use lowbit_kernels::Alone;
pub use lowbit_kernels::{Ranks, over_nccl};

/// Where Open MPI, MPICH's family and `srun` tell a process how many they started. Slurm's
/// `SLURM_NTASKS` will not do: a batch script has it too.
const COUNTS: [&str; 3] = [OPEN_MPI_COUNT, "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];
const OPEN_MPI_COUNT: &str = "OMPI_COMM_WORLD_SIZE";

/// All the processes of a run. The default is this one alone.
#[derive(Clone, Debug, Default)]
pub struct World {
    #[cfg(feature = "mpi")]
    joined: Option<mpi::Joined>,
}

impl World {
    /// Joins the other processes, if a launcher has started any. Call it once, and end with
    /// [`leave`](Self::leave): the launcher takes any other end for a crash, and stops them all.
    ///
    /// # Errors
    /// If there are others, and MPI cannot reach them.
    pub fn join() -> Result<Self, Error> {
        let count = |variable| Some((std::env::var(variable).ok()?.parse().ok()?, variable));
        match COUNTS.into_iter().find_map(count) {
            None | Some((0 | 1, _)) => match count(TORCH_COUNT) {
                Some((started @ 2.., _)) => Err(Error::NotMpi { started }),
                _ => Ok(Self::default()),
            },
            #[cfg(feature = "mpi")]
            Some((started, _)) => Ok(Self { joined: Some(mpi::Joined::new(started)?) }),
            #[cfg(not(feature = "mpi"))]
            Some((started, variable)) => Err(Error::NotBuiltIn { started, variable }),
        }
    }

    /// All of them, as one group.
    pub fn ranks(&self) -> Arc<dyn Ranks> {
        #[cfg(feature = "mpi")]
        if let Some(joined) = &self.joined {
            return joined.all.clone();
        }
        Arc::new(Alone)
    }

    /// Those on this machine.
    pub fn neighbours(&self) -> Arc<dyn Ranks> {
        #[cfg(feature = "mpi")]
        if let Some(joined) = &self.joined {
            return joined.neighbours.clone();
        }
        Arc::new(Alone)
    }

    /// Those that give the same `label`, in the order of their ranks. All must call this.
    pub fn group(&self, label: usize) -> Arc<dyn Ranks> {
        #[cfg(feature = "mpi")]
        if let Some(joined) = &self.joined {
            return joined.group(label);
        }
        let _ = label;
        Arc::new(Alone)
    }

    /// Whether a launcher relays this process's output. Open MPI's gives it a pseudo-terminal
    /// wherever that output ends up.
    pub fn has_launcher(&self) -> bool {
        COUNTS.into_iter().any(|variable| std::env::var_os(variable).is_some())
    }

    /// How long the launcher lets a process live after telling it to end, where that is known to be
    /// short. Open MPI's `mpirun` allows one second after Ctrl-C, SIGTERM or SIGHUP.
    pub fn short_notice(&self) -> Option<Duration> {
        std::env::var_os(OPEN_MPI_COUNT).map(|_| Duration::from_secs(1))
    }

    /// From now on, a process that has waited this long for the others, in MPI or in NCCL, ends the run and
    /// names those that are at fault. At first it waits for ever.
    pub fn limit_waits(&self, limit: Duration) {
        #[cfg(feature = "mpi")]
        self.joined.iter().for_each(|joined| joined.limit_waits(limit));
        let _ = limit;
    }

    /// Waits for the others to leave too, and returns each one's `fault`. No group works after this.
    ///
    /// The others may be waiting for something else from a process that has failed. So with a fault,
    /// it waits only a few seconds, and then prints that and ends them all.
    pub fn leave(self, fault: Option<Fault>) -> Vec<Option<Fault>> {
        #[cfg(feature = "mpi")]
        if let Some(joined) = self.joined {
            return joined.leave(fault);
        }
        vec![fault]
    }
}
