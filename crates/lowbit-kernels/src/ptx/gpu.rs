//! The cards, types and layouts that kernels are compiled for.

use std::fmt;

use burn::tensor::DType;

use super::recorder;
use crate::cube::CubeTensor;

/// Turing, Ampere, Ada, Hopper and the GeForce cards of Blackwell.
pub const ARCHITECTURES: [u32; 5] = [75, 80, 89, 90, 120];

/// Those that `PTX_CARDS` lists, or else all.
pub fn chosen_architectures() -> Vec<u32> {
    std::env::var("PTX_CARDS").map_or(ARCHITECTURES.into(), |list| {
        list.split(',').map(|arch| arch.parse().expect("PTX_CARDS is such as 75,80")).collect()
    })
}

/// A linear view is compiled differently for each.
#[derive(Clone, Copy, Debug)]
enum Layout {
    Dense,
    Padded,
    Transposed,
}

/// A card that runs nothing, with the type and the layout of the tensors to try on it.
pub struct Gpu {
    /// The compute capability: 80 is sm_80.
    pub arch: u32,
    /// FP32, FP16 or BF16.
    pub dtype: DType,
    layout: Layout,
    /// Whether tensors lie in buffers so long that kernels need 64-bit addresses.
    wide: bool,
    /// Its place among the three of its architecture.
    turn: usize,
}

impl Gpu {
    /// Three of each architecture. With three of those, any two of architecture, type, layout and
    /// address width meet in every way. All combinations would take six times as long.
    pub fn all(architectures: &[u32]) -> impl Iterator<Item = Self> {
        (0..3 * architectures.len()).map(|cell| {
            let (arch, turn) = (architectures[cell / 3], cell % 3);
            let row = ARCHITECTURES.iter().position(|&it| it == arch).expect("a known card");
            Self {
                arch,
                dtype: [DType::F32, DType::F16, DType::BF16][turn],
                layout: [Layout::Dense, Layout::Padded, Layout::Transposed][(row + turn) % 3],
                wide: (2 * row + turn) % 3 == 2,
                turn,
            }
        })
    }

    /// The bytes of shared memory that a cube may have.
    pub fn shared_memory(&self) -> usize {
        match self.arch {
            75 => 64 << 10,
            80 => 163 << 10,
            90 => 227 << 10,
            _ => 99 << 10,
        }
    }

    /// A tensor of the type under test.
    pub fn floats<const D: usize>(&self, shape: [usize; D]) -> CubeTensor {
        self.tensor(shape, self.dtype)
    }

    /// A tensor in the layout under test. It takes no memory, so it can have a real model's shape.
    pub fn tensor<const D: usize>(&self, shape: [usize; D], dtype: DType) -> CubeTensor {
        let mut stored = shape;
        match self.layout {
            Layout::Padded if D > 1 => stored[D - 1] += 8,
            Layout::Transposed if D > 1 => stored.swap(D - 2, D - 1),
            _ => {}
        }
        let len = if self.wide { 1 << 33 } else { stored.iter().product::<usize>() };
        let (client, device) = (recorder::client(), cubecl::Device::Cuda(Default::default()));
        let handle = client.empty(len * dtype.size());
        let mut tensor = CubeTensor::new_contiguous(client, device, stored.into(), handle, dtype);
        if matches!(self.layout, Layout::Transposed) && D > 1 {
            tensor.meta.swap(D - 2, D - 1);
        }
        *tensor.meta.shape_mut() = shape.into();
        tensor
    }

    /// A third of `variants`, for a kernel that has too many to try on every `Gpu`. Each still meets
    /// every architecture, layout and address width, but only one [`Self::dtype`]: name the type
    /// in the variant.
    pub fn share<T>(&self, variants: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
        variants.into_iter().skip(self.turn).step_by(3)
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bits = if self.wide { 64 } else { 32 };
        write!(f, "sm_{} ({:?}, {:?}, {bits}-bit)", self.arch, self.dtype, self.layout)
    }
}
