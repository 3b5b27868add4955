//! The functions of cuBLASLt that we call. They are the same in CUDA 12 and 13.

use std::ffi::{CStr, c_char, c_void};
use std::sync::LazyLock;

pub use cudarc::cublaslt::sys::{
    cublasComputeType_t as ComputeType, cublasLtEpilogue_t as Epilogue, cublasLtHandle_t as Handle,
    cublasLtMatmulAlgo_t as Algorithm, cublasLtMatmulDesc_t as Operation,
    cublasLtMatmulDescAttributes_t as Setting, cublasLtMatmulHeuristicResult_t as Choice,
    cublasLtMatmulPreference_t as Wishes, cublasLtMatmulPreferenceAttributes_t as Wish,
    cublasLtMatrixLayout_t as Layout, cublasLtMatrixLayoutAttribute_t as Property,
    cublasLtReductionScheme_t as Reduction, cudaDataType_t as DataType,
};
use cudarc::driver::sys::CUstream;

use super::driver::{driver, release};
use super::library::{find, functions};

type Status = i32;
type Bytes = *const c_void;

functions!(CublasLt {
    cuda_version = "cublasLtGetCudartVersion": fn() -> usize;
    status_name = "cublasLtGetStatusName": fn(Status) -> *const c_char;
    create = "cublasLtCreate": fn(*mut Handle) -> Status;
    new_operation = "cublasLtMatmulDescCreate": fn(*mut Operation, ComputeType, DataType) -> Status;
    set = "cublasLtMatmulDescSetAttribute": fn(Operation, Setting, Bytes, usize) -> Status;
    drop_operation = "cublasLtMatmulDescDestroy": fn(Operation) -> Status;
    new_layout = "cublasLtMatrixLayoutCreate": fn(*mut Layout, DataType, u64, u64, i64) -> Status;
    describe = "cublasLtMatrixLayoutSetAttribute": fn(Layout, Property, Bytes, usize) -> Status;
    drop_layout = "cublasLtMatrixLayoutDestroy": fn(Layout) -> Status;
    new_wishes = "cublasLtMatmulPreferenceCreate": fn(*mut Wishes) -> Status;
    wish = "cublasLtMatmulPreferenceSetAttribute": fn(Wishes, Wish, Bytes, usize) -> Status;
    drop_wishes = "cublasLtMatmulPreferenceDestroy": fn(Wishes) -> Status;
    choose = "cublasLtMatmulAlgoGetHeuristic": fn(
        Handle, Operation, Layout, Layout, Layout, Layout, Wishes, i32, *mut Choice, *mut i32
    ) -> Status;
    multiply = "cublasLtMatmul": fn(
        Handle, Operation, *const f32, u64, Layout, u64, Layout, *const f32, u64, Layout, u64, Layout,
        *const Algorithm, u64, usize, CUstream
    ) -> Status;
});

impl CublasLt {
    pub fn check(&self, status: Status) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: every status has a constant C string.
        let name = unsafe { CStr::from_ptr((self.status_name)(status)) };
        Err(name.to_string_lossy().into())
    }
}

/// The newest that serves the driver and all its cards, or else what to install.
pub fn library() -> Result<&'static CublasLt, &'static str> {
    static LIBRARY: LazyLock<Result<CublasLt, String>> = LazyLock::new(|| {
        let driver = driver()?;
        let mut capabilities = driver.cards.iter().map(|card| card.capability);
        // CUDA 13 has dropped the cards before Turing, and Blackwell came with 12.8.
        let newest =
            if capabilities.clone().any(|it| it < 75) { 12 } else { driver.version / 1000 };
        let oldest = if capabilities.any(|it| it >= 100) { 12080 } else { 12000 };
        let name = |major| match cfg!(windows) {
            true => format!("cublasLt64_{major}.dll"),
            false => format!("libcublasLt.so.{major}"),
        };
        let found = find(&(12..=newest).rev().map(name).collect::<Vec<_>>(), |path| {
            let library = CublasLt::load(path).map_err(|error| error.to_string())?;
            // SAFETY: this only returns a number.
            match unsafe { (library.cuda_version)() } as u32 {
                version if version < oldest => Err(format!("CUDA {} is too old", release(version))),
                _ => Ok(library),
            }
        });
        let wheel = if newest == 12 { "nvidia-cublas-cu12" } else { "'nvidia-cublas==13.*'" };
        found.map_err(|why| format!("{why}; install it with `pip install {wheel}`"))
    });
    LIBRARY.as_ref().map_err(String::as_str)
}
