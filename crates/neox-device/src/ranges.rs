//! NVTX ranges, which Nsight shows above the kernels.

#[cfg(feature = "cuda")]
use lowbit_kernels::cuda::nvtx;

use crate::DeviceChoice;

/// One range at a time; by default, none at all.
#[derive(Default)]
pub struct Ranges {
    /// Set if they are wanted.
    #[cfg(feature = "cuda")]
    open: Option<Option<nvtx::Range>>,
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
impl Ranges {
    /// Those of a run on `choice`, or what to install.
    pub fn on(choice: DeviceChoice) -> Result<Self, &'static str> {
        #[cfg(feature = "cuda")]
        if let DeviceChoice::Cuda(_) = choice {
            return nvtx::available().map(|()| Self { open: Some(None) });
        }
        Ok(Self::default())
    }

    /// Ends the open range, and begins one of this `name`, if there is a name.
    pub fn switch(&mut self, name: Option<impl ToString>) {
        #[cfg(feature = "cuda")]
        if let Some(open) = &mut self.open {
            *open = None;
            *open = name.and_then(|name| nvtx::Range::open(&name.to_string()).ok());
        }
    }
}
