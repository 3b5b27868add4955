//! NVIDIA's driver and libraries, as this machine has them.

pub(crate) mod cublas;
mod driver;
mod library;
pub(crate) mod nccl;
pub mod nvtx;
#[cfg(test)]
mod pitch_tests;
pub(crate) mod queue;

pub use driver::{Card, Driver, driver};

use crate::cube::Client;

/// The file that cuBLASLt was loaded from, or else what to install.
pub fn cublas_file() -> Result<&'static str, &'static str> {
    cublas::library().map(|it| it.file.as_str())
}

/// Each library's name, and the file that was loaded, or else what to install.
pub fn libraries() -> [(&'static str, Result<&'static str, &'static str>); 3] {
    [
        ("cuBLASLt", cublas_file()),
        ("NCCL", nccl::library().map(|it| it.file.as_str())),
        ("NVTX", nvtx::library().map(|it| it.file.as_str())),
    ]
}

pub(crate) fn is_cuda(client: &Client) -> bool {
    client.name() == "cuda"
}

/// What the driver could still allocate.
pub(crate) fn free_bytes(client: &Client) -> Option<u64> {
    // The device's context is current on its own thread.
    let (free, _) = client.exclusive(cudarc::driver::result::mem_get_info).ok()?.ok()?;
    Some(free as u64)
}

/// `None` for a device that is not CUDA's.
pub(crate) fn card_of(device: &burn::tensor::Device) -> Option<&'static Card> {
    match device.clone().inner().as_dispatch() {
        burn::backend::DispatchDevice::Cube(cubecl::Device::Cuda(device)) => {
            driver().ok()?.cards.get(device.index)
        }
        _ => None,
    }
}
