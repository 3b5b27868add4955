//! NVTX ranges, which Nsight shows above the kernels. They never wait for the device.

/// An open range, which ends when it is dropped.
#[cfg(feature = "cuda")]
pub(super) use cudarc::nvtx::Range;

#[cfg(not(feature = "cuda"))]
pub(super) enum Range {}

/// Why there will be no ranges.
pub(super) const MISSING: &str = "there will be no NVTX ranges, as libnvToolsExt is not on the \
    library path; from CUDA 12.9 on, link libnvToolsExt.so to the toolkit's libnvtx3interop.so";

/// Opens a named range.
pub(super) type Opener = fn(&'static str) -> Range;

/// `None` without NVTX's library, where cudarc would panic at the first range.
pub(super) fn load() -> Option<Opener> {
    #[cfg(feature = "cuda")]
    // SAFETY: this loads NVIDIA's library, whose initialisers ask nothing of the caller.
    if unsafe { cudarc::nvtx::sys::is_culib_present() } {
        return Some(cudarc::nvtx::scoped_range::<&'static str>);
    }
    None
}
