//! What this build can use on this machine.

use burn::tensor::{DType, Device};
use neox_config::Error;
use serde::Serialize;

use crate::{DeviceChoice, backends};

/// Every device, and what keeps the others out of reach.
#[derive(Debug)]
#[non_exhaustive]
pub struct Survey {
    /// What `--device auto` comes to.
    pub auto: String,
    /// Those that opened, the GPUs first.
    pub devices: Vec<DeviceFacts>,
    /// Backends and cards that cannot be used, each with the reason.
    pub unavailable: Vec<(String, String)>,
    /// NVIDIA's driver and libraries, each with what was found or else what to install.
    pub libraries: Vec<(&'static str, Result<String, String>)>,
}

/// What a run would find on one device.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceFacts {
    /// Its value of `--device`.
    pub device: String,
    /// As its driver names it.
    pub model: String,
    /// What a run's plan is held against, if the driver says.
    pub memory_bytes: Option<u64>,
    /// The float types that it computes in.
    pub precisions: Vec<&'static str>,
    /// Whose kernels multiply floats.
    pub products: &'static str,
    /// Why attention in FP16 is tiled and not fused, if it is.
    pub slow_attention: Option<&'static str>,
    /// Why INT8 products are slower than those of floats, if they are.
    pub slow_int8: Option<&'static str>,
}

impl Survey {
    /// Opens every device.
    pub fn take() -> Result<Self, Error> {
        let auto = DeviceChoice::Auto.resolve(0)?.to_string();
        let (mut devices, mut unavailable) = (Vec::new(), Vec::new());
        for backend in backends::GPUS.into_iter().chain([DeviceChoice::Cpu]) {
            let count = backends::count(backend).unwrap_or_else(|why| {
                unavailable.push((backend.backend().to_owned(), why));
                0
            });
            for choice in (0..count).map(|index| backend.numbered(index)) {
                choice.cache_note();
                match backends::open(choice) {
                    Ok(device) => devices.push(DeviceFacts::of(choice, &device)),
                    Err(why) => unavailable.push((choice.to_string(), why)),
                }
            }
        }
        Ok(Self { auto, devices, unavailable, libraries: backends::libraries() })
    }
}

impl DeviceFacts {
    /// `device` is what `choice` opened.
    pub fn of(choice: DeviceChoice, device: &Device) -> Self {
        let types = [(DType::F32, "FP32"), (DType::F16, "FP16"), (DType::BF16, "BF16")];
        let types = types.into_iter().filter(|&(it, _)| lowbit_kernels::supports_dtype(device, it));
        Self {
            device: choice.to_string(),
            model: backends::model(choice, device),
            memory_bytes: choice.capacity(device),
            precisions: types.map(|(_, name)| name).collect(),
            products: match choice {
                DeviceChoice::Cuda(_) if lowbit_kernels::slow_products(device).is_none() => {
                    "cuBLASLt"
                }
                _ if lowbit_kernels::is_gpu(device) => "Burn",
                _ => "neox8",
            },
            slow_attention: lowbit_kernels::slow_attention(device, DType::F16, 64),
            slow_int8: lowbit_kernels::slow_int8(device),
        }
    }
}
