//! How a process fails to join the others, or ends badly among them.

/// Where `torchrun`, `accelerate` and `deepspeed` count their processes, which MPI cannot reach.
pub(crate) const TORCH_COUNT: &str = "WORLD_SIZE";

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
