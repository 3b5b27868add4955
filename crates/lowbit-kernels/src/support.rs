//! Which devices and types the kernels run on. On any other they panic, or worse.

use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device};

/// Whether this build has kernels for `device`'s backend.
pub fn has_kernels(device: &Device) -> bool {
    match device.clone().inner().as_dispatch() {
        DispatchDevice::Flex(_) => true,
        #[cfg(feature = "cubecl")]
        DispatchDevice::Cube(_) => true,
        _ => false,
    }
}

/// Whether `device` can compute in `dtype`.
pub fn supports_dtype(device: &Device, dtype: DType) -> bool {
    // CubeCL's CPU runtime claims BF16. But unless the system's C runtime is from GCC 13 or later,
    // its JIT fails to find `__truncsfbf2`, and the result reads back as zeros.
    #[cfg(feature = "cubecl")]
    if let DispatchDevice::Cube(cubecl::Device::Cpu(_)) = device.clone().inner().as_dispatch()
        && dtype == DType::BF16
    {
        return false;
    }
    device.supports_dtype(dtype)
}
