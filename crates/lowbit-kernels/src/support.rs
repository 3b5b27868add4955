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
    // It claims BF16 for every NVIDIA card too, but that arithmetic came with Ampere, sm_80.
    #[cfg(feature = "cuda")]
    if dtype == DType::BF16 && crate::cuda::card_of(device).is_some_and(|card| card.capability < 80)
    {
        return false;
    }
    device.supports_dtype(dtype)
}

/// Whether `device` is a graphics card, and so wants its work in larger pieces than a CPU's caches.
pub fn is_gpu(device: &Device) -> bool {
    #[cfg(feature = "cubecl")]
    if let Some(client) = crate::cube::client_of(device) {
        return !crate::cube::is_software(&client);
    }
    let _ = device;
    false
}

/// What its driver calls a CubeCL device.
pub fn device_name(device: &Device) -> Option<String> {
    #[cfg(feature = "cubecl")]
    if let Some(client) = crate::cube::client_of(device) {
        return Some(client.properties().identity.name.clone());
    }
    let _ = device;
    None
}

/// The bytes that this process may hold on a GPU: on CUDA, those that others have left. `None` for
/// any other device, and for a driver that does not say.
pub fn memory_capacity(device: &Device) -> Option<u64> {
    #[cfg(feature = "cubecl")]
    if let Some(client) = crate::cube::client_of(device).filter(|_| is_gpu(device)) {
        #[cfg(feature = "cuda")]
        if crate::cuda::is_cuda(&client) {
            let held = device.memory_pool_usage()?.bytes_reserved;
            return Some(held + crate::cuda::free_bytes(&client)?);
        }
        return client.properties().memory.max_memory();
    }
    let _ = device;
    None
}

/// Why INT8 products on `device` are slower than those of floats, if they are.
pub fn slow_int8(device: &Device) -> Option<&'static str> {
    #[cfg(feature = "cubecl")]
    if let Some(client) = crate::cube::client_of(device) {
        if crate::special::is_hopper(&client) {
            return Some(
                "Hopper multiplies floats with `wgmma`, which our INT8 kernel does not use",
            );
        }
        let is_fast = is_gpu(device) && crate::int8::cube::Cores::of(&client).is_some();
        return (!is_fast).then_some("it takes NVIDIA's tensor cores, from Turing on, under CUDA");
    }
    let _ = device;
    (!crate::host::integer::is_fast()).then_some("it takes AVX2, or NEON with dot products")
}

/// Why matrix products on `device` are slower than they could be, if they are.
pub fn slow_products(device: &Device) -> Option<&'static str> {
    #[cfg(feature = "cuda")]
    if crate::cuda::card_of(device).is_some() {
        return crate::cuda::cublas::library().err();
    }
    let _ = device;
    None
}

/// Why attention over heads of `head_size` in `dtype` takes many launches on `device`, and not a fused
/// kernel, if it does.
pub fn slow_attention(device: &Device, dtype: DType, head_size: usize) -> Option<&'static str> {
    #[cfg(feature = "cubecl")]
    if let Some(client) = crate::cube::client_of(device) {
        return crate::attention::flash::Plan::of(&client, dtype, head_size).err();
    }
    let _ = (device, dtype, head_size);
    None
}

/// Does `work`, which calls many kernels on `device`. On Flex that is on one of the kernels' own threads: from
/// outside, each kernel would wake a worker and then wait to be woken. CubeCL's streams belong to threads,
/// so its work stays on this one.
pub fn among_workers<T: Send>(device: &Device, work: impl FnOnce() -> T + Send) -> T {
    match device.clone().inner().as_dispatch() {
        DispatchDevice::Flex(_) => rayon::scope(|_| work()),
        _ => work(),
    }
}
