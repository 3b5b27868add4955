//! NVTX ranges, which Nsight shows above the kernels.

#[cfg(feature = "cuda")]
use lowbit_kernels::cuda::nvtx::Range;

use crate::DeviceChoice;

#[cfg(not(feature = "cuda"))]
struct Range;

#[cfg(not(feature = "cuda"))]
impl Range {
    fn open(_name: &str) -> Result<Self, &'static str> {
        Err("this build has no CUDA")
    }
}

/// One range at a time; by default, none at all.
#[derive(Default)]
pub(super) struct Ranges {
    are_wanted: bool,
    open: Option<Range>,
}

impl Ranges {
    /// Or what to install.
    pub fn on(choice: DeviceChoice) -> Result<Self, &'static str> {
        match choice {
            DeviceChoice::Cuda(_) => {
                Range::open("start").map(|_| Self { are_wanted: true, open: None })
            }
            _ => Ok(Self::default()),
        }
    }

    pub fn open(&mut self, name: &str) {
        self.open = self.are_wanted.then(|| Range::open(name).ok()).flatten();
    }

    pub fn close(&mut self) {
        self.open = None;
    }
}
