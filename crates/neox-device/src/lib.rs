//! Finds and opens a run's device, and measures its memory. No other part of neox8 names a backend.

mod backends;
mod cgroup;
mod choice;
mod host;
#[cfg(feature = "gpu")]
mod kernel_cache;
mod open;
mod peak;
mod ranges;
mod survey;

pub use backends::{HAS_LLVM, finish_launches};
pub use choice::DeviceChoice;
pub use host::{check_model_fits, host_capacity, host_free_bytes, share_cores};
pub use peak::{PeakMemory, peak_resident_bytes};
pub use ranges::Ranges;
pub use survey::{DeviceFacts, Survey};
