use std::fmt;
use std::str::FromStr;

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
    pub(crate) fn backend(self) -> &'static str {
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

    pub(crate) fn numbered(self, index: usize) -> Self {
        match self {
            Self::Cuda(_) => Self::Cuda(index),
            Self::Rocm(_) => Self::Rocm(index),
            only => only,
        }
    }

    /// Whether on this machine it multiplies BF16 faster than FP16.
    pub fn favors_bf16(self) -> bool {
        self == Self::Cpu && lowbit_kernels::host_favors_bf16()
    }

    /// Whether its tensors lie in the host's memory.
    pub fn uses_host_memory(self) -> bool {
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
