//! Chooses the device. No other part of the trainer names a backend.

mod backends;
#[cfg(feature = "gpu")]
mod kernel_cache;
mod survey;

use std::fmt;
use std::str::FromStr;

use burn::tensor::{DType, Device};

use crate::Error;
pub use backends::finish_launches;
pub use survey::{DeviceFacts, Survey};

/// A value of `--device`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The first GPU that is built in and present, under CUDA, ROCm, Metal or Vulkan; or else the CPU.
    #[default]
    Auto,
    /// Burn's Flex backend with the host kernels.
    Cpu,
    /// An NVIDIA GPU, by index.
    Cuda(usize),
    /// An AMD GPU, by index.
    Rocm(usize),
    /// Apple's GPU.
    Metal,
    /// The default Vulkan device, which may be a software driver.
    Vulkan,
    /// CubeCL's CPU runtime, which runs the GPU kernels. It is slow, and meant for tests.
    CubeCpu,
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let (backend, index) = name.split_once(':').unwrap_or((name, "0"));
        match (name, backend, index.parse()) {
            ("auto", ..) => Ok(Self::Auto),
            ("cpu", ..) => Ok(Self::Cpu),
            ("metal", ..) => Ok(Self::Metal),
            ("vulkan", ..) => Ok(Self::Vulkan),
            ("cube-cpu", ..) => Ok(Self::CubeCpu),
            (_, "cuda", Ok(index)) => Ok(Self::Cuda(index)),
            (_, "rocm", Ok(index)) => Ok(Self::Rocm(index)),
            _ => Err(format!("expected {}", Self::NAMES)),
        }
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cuda(index) | Self::Rocm(index) => write!(f, "{}:{index}", self.backend()),
            _ => f.write_str(self.backend()),
        }
    }
}

impl DeviceChoice {
    /// What can be parsed.
    pub const NAMES: &str = "auto, cpu, cuda, cuda:N, rocm, rocm:N, metal, vulkan or cube-cpu";

    /// Also the name of the Cargo feature that builds it in.
    fn backend(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Cpu => "cpu",
            Self::Cuda(_) => "cuda",
            Self::Rocm(_) => "rocm",
            Self::Metal => "metal",
            Self::Vulkan => "vulkan",
            Self::CubeCpu => "cube-cpu",
        }
    }

    /// What `Auto` tries before the CPU, in order.
    pub(crate) fn built_in_gpus() -> impl Iterator<Item = Self> {
        backends::GPUS.into_iter().filter(|&gpu| backends::is_built_in(gpu))
    }

    /// The device, and the choice that `Auto` came to.
    pub fn open(self) -> Result<(Self, Device), Error> {
        self.open_for(0)
    }

    /// The same for the rank that is number `place` on its machine.
    pub(crate) fn open_for(self, place: usize) -> Result<(Self, Device), Error> {
        let choice = self.resolve(place)?;
        choice.cache_note();
        Ok((choice, backends::open(choice).map_err(|problem| choice.refusal(problem))?))
    }

    /// The device of the rank that is number `place` on its machine, which is not opened. Ranks take
    /// numbered GPUs in turn, from the chosen one on.
    fn resolve(self, place: usize) -> Result<Self, Error> {
        if self == Self::Auto {
            let gpu = Self::built_in_gpus().find(|&gpu| backends::count_gpus(gpu).is_ok());
            return gpu.unwrap_or(Self::Cpu).resolve(place);
        }
        let count = backends::count(self).map_err(|problem| self.refusal(problem))?;
        match self {
            Self::Cuda(first) | Self::Rocm(first) if first >= count => {
                Err(self.refusal(format!("the last GPU here is {}", self.numbered(count - 1))))
            }
            Self::Cuda(first) | Self::Rocm(first) => {
                Ok(self.numbered(first + place % (count - first)))
            }
            _ => Ok(self),
        }
    }

    fn numbered(self, index: usize) -> Self {
        match self {
            Self::Cuda(_) => Self::Cuda(index),
            Self::Rocm(_) => Self::Rocm(index),
            only => only,
        }
    }

    fn refusal(self, problem: String) -> Error {
        Error::input(format!("--device {self}"), problem)
    }

    /// Lines for the user about what this machine lacks, to be shown before any data is read.
    ///
    /// # Errors
    /// If there is no such device.
    pub fn warnings(self) -> Result<Vec<String>, Error> {
        let choice = self.resolve(0)?;
        let tried = Self::built_in_gpus().take_while(|gpu| self == Self::Auto && *gpu != choice);
        let passed_over = tried.filter_map(|gpu| {
            let why = backends::count_gpus(gpu).err()?;
            Some(format!("using {choice} and not {}: {why}", gpu.backend()))
        });
        let products = backends::lacks_cublas(choice)
            .map(|why| format!("matrix products will be much slower than they could be: {why}"));
        let lines = passed_over.chain(products).chain(choice.cache_note().map(str::to_owned));
        Ok(lines.map(|line| format!("warning: {line}")).collect())
    }

    /// Sets up the cache of kernels, and says if it cannot be kept.
    fn cache_note(self) -> Option<&'static str> {
        #[cfg(feature = "gpu")]
        if self != Self::Cpu {
            return kernel_cache::configure();
        }
        None
    }

    /// The same bytes in the ranks of one machine that would share a device's memory.
    pub(crate) fn identity(self, place: usize) -> Vec<u8> {
        self.resolve(place).map(backends::identity).unwrap_or_default()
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

    /// A line for a user whose model gets tiled attention on a GPU.
    pub fn attention_note(self, device: &Device, dtype: DType, head_size: usize) -> Option<String> {
        let why = lowbit_kernels::slow_attention(device, dtype, head_size)?;
        lowbit_kernels::is_gpu(device)
            .then(|| format!("warning: attention on {self} will be tiled, which is slower: {why}"))
    }

    pub(crate) fn uses_host_memory(self) -> bool {
        matches!(self, Self::Cpu | Self::CubeCpu)
    }
}

#[cfg(test)]
mod tests {
    use super::DeviceChoice;

    #[test]
    fn every_name_is_read_as_it_is_written() {
        for name in DeviceChoice::NAMES.replace(" or", ",").replace('N', "3").split(", ") {
            let written = name.parse::<DeviceChoice>().unwrap().to_string();
            assert_eq!(written.trim_end_matches(":0"), name);
        }
        for name in ["", "cuda:", "cuda:-1", "rocm:x", "metal:0", "cpu:1", "hip"] {
            assert!(name.parse::<DeviceChoice>().is_err(), "{name}");
        }
    }
}
