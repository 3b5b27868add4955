//! The functions of NCCL that we call.

use std::ffi::{CStr, c_char};
use std::sync::LazyLock;

use cudarc::driver::sys::CUstream;
pub use cudarc::nccl::sys::{
    ncclComm_t as Communicator, ncclDataType_t as DataType, ncclRedOp_t as Reduction,
    ncclUniqueId as UniqueId,
};

use super::driver::driver;
use super::library::{find, functions};

type Status = i32;

functions!(Nccl {
    describe = "ncclGetErrorString": fn(Status) -> *const c_char;
    new_id = "ncclGetUniqueId": fn(*mut UniqueId) -> Status;
    join = "ncclCommInitRank": fn(*mut Communicator, i32, UniqueId, i32) -> Status;
    group_start = "ncclGroupStart": fn() -> Status;
    group_end = "ncclGroupEnd": fn() -> Status;
    all_reduce = "ncclAllReduce":
        fn(u64, u64, usize, DataType, Reduction, Communicator, CUstream) -> Status;
    reduce_scatter = "ncclReduceScatter":
        fn(u64, u64, usize, DataType, Reduction, Communicator, CUstream) -> Status;
    all_gather = "ncclAllGather": fn(u64, u64, usize, DataType, Communicator, CUstream) -> Status;
});

impl Nccl {
    pub fn check(&self, status: Status) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: every status has a constant C string.
        let text = unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy();
        Err(format!("NCCL failed: {text}; NCCL_DEBUG=WARN says more"))
    }
}

/// The library, or else what to install.
pub fn library() -> Result<&'static Nccl, &'static str> {
    static LIBRARY: LazyLock<Result<Nccl, String>> = LazyLock::new(|| {
        let major = driver()?.version / 1000;
        let names = ["libnccl.so.2", "libnccl.so"].map(str::to_owned);
        find(&names, |path| Nccl::load(path).map_err(|error| error.to_string()))
            .map_err(|why| format!("{why}; install it with `pip install nvidia-nccl-cu{major}`"))
    });
    LIBRARY.as_ref().map_err(String::as_str)
}
