//! From a choice to a device, and what to tell the user of it.

use burn::tensor::{DType, Device};
use neox_config::Error;

use crate::{DeviceChoice, backends, host_capacity};

impl DeviceChoice {
    /// What `Auto` tries before the CPU, in order.
    fn built_in_gpus() -> impl Iterator<Item = Self> {
        backends::GPUS.into_iter().filter(|&gpu| backends::is_built_in(gpu))
    }

    /// What `Auto` comes to on a machine that has all that this build can use.
    pub fn built_in(self) -> Self {
        if self == Self::Auto { Self::built_in_gpus().next().unwrap_or(Self::Cpu) } else { self }
    }

    /// The device of the rank that is number `place` on its machine, and the choice that names it.
    pub fn open(self, place: usize) -> Result<(Self, Device), Error> {
        let choice = self.resolve(place)?;
        choice.cache_note();
        Ok((choice, backends::open(choice).map_err(|problem| choice.refusal(problem))?))
    }

    /// The device of the rank that is number `place` on its machine, which is not opened. Ranks take
    /// numbered GPUs in turn, from the chosen one on.
    pub(crate) fn resolve(self, place: usize) -> Result<Self, Error> {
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
    pub(crate) fn cache_note(self) -> Option<&'static str> {
        #[cfg(feature = "gpu")]
        if self != Self::Cpu {
            return crate::kernel_cache::configure();
        }
        None
    }

    /// The same bytes in the ranks of one machine that would share a device's memory.
    pub fn identity(self, place: usize) -> Vec<u8> {
        self.resolve(place).map(backends::identity).unwrap_or_default()
    }

    /// The bytes that a run may use, if the system or the driver says.
    pub fn capacity(self, device: &Device) -> Option<u64> {
        if self.uses_host_memory() {
            host_capacity()
        } else {
            lowbit_kernels::memory_capacity(device)
        }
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
}
