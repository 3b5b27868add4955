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

#[cfg(feature = "mpi")]
mod mpi;

use std::sync::Arc;
use std::time::Duration;

use lowbit_kernels::Alone;
pub use lowbit_kernels::{Ranks, over_nccl};

/// Where Open MPI, MPICH's family and `srun` tell a process how many they started. Slurm's
/// `SLURM_NTASKS` will not do: a batch script has it too.
const COUNTS: [&str; 3] = [OPEN_MPI_COUNT, "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];
const OPEN_MPI_COUNT: &str = "OMPI_COMM_WORLD_SIZE";

/// Where `torchrun`, `accelerate` and `deepspeed` do. Their processes cannot reach each other by MPI.
const TORCH_COUNT: &str = "WORLD_SIZE";

/// Why a process that was started among others cannot reach them.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The `mpi` feature is off.
    #[error(
        "this is one of {started} processes ({variable}), and this build has no MPI; build with \
         `--features mpi`"
    )]
    NotBuiltIn {
        /// How many the launcher started.
        started: usize,
        /// The variable that says so.
        variable: &'static str,
    },
    /// The launcher does not speak to this MPI library.
    #[error(
        "{started} processes were started, but MPI joined {joined}; use the `mpirun` of the library \
         that this was built with, or `srun --mpi=pmix`"
    )]
    Apart {
        /// How many the launcher started.
        started: usize,
        /// How many MPI found.
        joined: usize,
    },
    /// The launcher is one of PyTorch's.
    #[error(
        "this is one of {started} processes ({TORCH_COUNT}), as torchrun starts them, and each \
         would train alone; start them with `mpirun -n {started}`, or unset {TORCH_COUNT} for one"
    )]
    NotMpi {
        /// How many the launcher started.
        started: usize,
    },
    /// The library could not start.
    #[error("cannot start MPI: {0}")]
    Start(String),
}

/// How a process ends badly.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// Its exit code.
    pub code: u8,
    /// What to tell the user.
    pub message: String,
}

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

    /// How long the launcher lets a process live after telling it to end, where that is known to be
    /// short. Open MPI's `mpirun` allows one second after Ctrl-C, SIGTERM or SIGHUP.
    pub fn short_notice(&self) -> Option<Duration> {
        std::env::var_os(OPEN_MPI_COUNT).map(|_| Duration::from_secs(1))
    }

    /// From now on, a process that has waited this long for the others ends the run. At first it
    /// waits for ever.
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
