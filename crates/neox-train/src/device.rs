//! Chooses the device. No other part of the trainer names a backend.

use std::fmt;
use std::str::FromStr;

use burn::tensor::Device;

use crate::Error;

/// A value of `--device`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The best device that is built in and present: CUDA, a Vulkan GPU, or else the CPU.
    #[default]
    Auto,
    /// Burn's Flex backend with the host kernels.
    Cpu,
    /// An NVIDIA GPU, by index.
    Cuda(usize),
    /// The default Vulkan device, which may be a software driver.
    Vulkan,
    /// CubeCL's CPU runtime, which runs the GPU kernels. It is slow, and meant for tests.
    CubeCpu,
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            "vulkan" => Ok(Self::Vulkan),
            "cube-cpu" => Ok(Self::CubeCpu),
            _ => name
                .strip_prefix("cuda:")
                .and_then(|index| index.parse().ok())
                .map(Self::Cuda)
                .ok_or_else(|| "expected auto, cpu, cuda, cuda:N, vulkan or cube-cpu".to_owned()),
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Vulkan => f.write_str("vulkan"),
            Self::CubeCpu => f.write_str("cube-cpu"),
        }
    }
}

impl DeviceChoice {
    /// The device, and the choice that `Auto` came to.
    pub fn open(self) -> Result<(Self, Device), Error> {
        self.open_for(0)
    }

    /// The same for the rank that is number `place` on its machine. Those take NVIDIA's GPUs in turn,
    /// from the chosen one on.
    pub(crate) fn open_for(self, place: usize) -> Result<(Self, Device), Error> {
        #[cfg(any(feature = "cuda", feature = "vulkan"))]
        if self != Self::Cpu {
            crate::kernel_cache::configure();
        }
        let device = match self {
            Self::Auto => {
                let gpu = cuda(0, place);
                let gpu = gpu.or_else(|_| vulkan(false).map(|device| (Self::Vulkan, device)));
                return Ok(gpu.unwrap_or_else(|_| (Self::Cpu, Device::flex())));
            }
            Self::Cpu => Ok((self, Device::flex())),
            Self::Cuda(first) => cuda(first, place),
            Self::Vulkan => vulkan(true).map(|device| (self, device)),
            Self::CubeCpu => cube_cpu().map(|device| (self, device)),
        };
        device.map_err(|problem| Error::input(format!("--device {self}"), problem))
    }

    /// The bytes that a run may use on a GPU, if its driver says.
    pub fn capacity(self, device: &Device) -> Option<u64> {
        if self.uses_host_memory() { None } else { lowbit_kernels::memory_capacity(device) }
    }

    /// A line for a user who asks for INT8 on a device that is slow at it.
    pub fn int8_note(self, device: &Device) -> Option<String> {
        let why = burn_lowbit::slow_int8(device)?;
        Some(format!("warning: {self} has no fast INT8, so this will be slower than floats: {why}"))
    }

    pub(crate) fn uses_host_memory(self) -> bool {
        matches!(self, Self::Cpu | Self::CubeCpu)
    }
}

#[cfg(not(all(feature = "cuda", feature = "vulkan", feature = "cube-cpu")))]
fn not_built_in<T>(feature: &str) -> Result<T, String> {
    Err(format!("this build does not have that backend; build with `--features {feature}`"))
}

#[cfg(feature = "cuda")]
fn cuda(first: usize, place: usize) -> Result<(DeviceChoice, Device), String> {
    match Device::enumerate(burn::tensor::DeviceType::Cuda).len() {
        0 => Err("found no NVIDIA GPU with a working driver".to_owned()),
        count if first >= count => Err(format!("the last GPU here is cuda:{}", count - 1)),
        count => {
            let index = first + place % (count - first);
            Ok((DeviceChoice::Cuda(index), Device::cuda(index)))
        }
    }
}

#[cfg(not(feature = "cuda"))]
fn cuda(_first: usize, _place: usize) -> Result<(DeviceChoice, Device), String> {
    not_built_in("cuda")
}

#[cfg(feature = "vulkan")]
fn vulkan(allow_software: bool) -> Result<Device, String> {
    use burn::tensor::{DeviceKind, DeviceType};
    let software = Device::vulkan(DeviceKind::Cpu);
    let devices = Device::enumerate(DeviceType::Vulkan);
    if devices.iter().any(|device| allow_software || *device != software) {
        Ok(Device::vulkan(DeviceKind::DefaultDevice))
    } else {
        Err("found no device with a Vulkan driver".to_owned())
    }
}

#[cfg(not(feature = "vulkan"))]
fn vulkan(_allow_software: bool) -> Result<Device, String> {
    not_built_in("vulkan")
}

fn cube_cpu() -> Result<Device, String> {
    #[cfg(feature = "cube-cpu")]
    return Ok(Device::cpu());
    #[cfg(not(feature = "cube-cpu"))]
    not_built_in("cube-cpu")
}
