//! NVTX ranges, which Nsight shows above the kernels. They never wait for the device.

use std::ffi::{CString, c_char};
use std::sync::LazyLock;

use super::library::{find, functions};

functions!(Nvtx {
    start = "nvtxRangeStartA": fn(*const c_char) -> u64;
    end = "nvtxRangeEnd": fn(u64) -> ();
});

pub(super) fn library() -> Result<&'static Nvtx, &'static str> {
    static LIBRARY: LazyLock<Result<Nvtx, String>> = LazyLock::new(|| {
        // The first took the second's place in CUDA 12.9.
        let names = ["libnvtx3interop.so.1", "libnvToolsExt.so.1"].map(str::to_owned);
        find(&names, |path| Nvtx::load(path).map_err(|error| error.to_string()))
            .map_err(|why| format!("{why}; install it with `pip install nvidia-nvtx`"))
    });
    LIBRARY.as_ref().map_err(String::as_str)
}

/// Whether ranges can be opened, or else what to install.
pub fn available() -> Result<(), &'static str> {
    library().map(drop)
}

/// An open range, which ends when it is dropped.
pub struct Range {
    library: &'static Nvtx,
    id: u64,
}

impl Range {
    /// # Errors
    /// What to install, if NVTX's library is missing.
    ///
    /// # Panics
    /// If `name` has a NUL in it.
    pub fn open(name: &str) -> Result<Self, &'static str> {
        let (library, name) = (library()?, CString::new(name).expect("a name has no NUL"));
        // SAFETY: NVTX copies the name.
        Ok(Self { library, id: unsafe { (library.start)(name.as_ptr()) } })
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        // SAFETY: the range is open, and ends once.
        unsafe { (self.library.end)(self.id) }
    }
}
