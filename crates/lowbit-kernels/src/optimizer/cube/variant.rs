//! What the kernel is specialised on, and where that puts each unit's elements.

use burn::tensor::DType;
use lowbit_spec::rules::{Formula, Moments};
use lowbit_spec::{StateFormat, WeightFormat};

use crate::blockwise::cube::fits_registers;
use crate::cube::*;
use crate::optimizer::codec::stochastic::threshold;
use crate::optimizer::{Layout, Update};

/// All that the kernel is specialised on, beside the types of its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub formula: Formula,
    pub moments: Moments,
    pub state: StateFormat,
    pub dtype: DType,
    pub weights: WeightFormat,
    pub block_size: usize,
    pub warp: usize,
    /// Elements per run: at least two, since two 4-bit codes share a byte.
    pub run: usize,
}

impl Variant {
    pub fn new(update: &Update, block_size: usize, warp: usize, run: usize) -> Self {
        let Layout { moments, state, dtype, weights, .. } = update.layout;
        Self { formula: update.formula, moments, state, dtype, weights, block_size, warp, run }
    }

    /// Elements per unit.
    pub fn slots(&self) -> usize {
        self.block_size / self.warp
    }

    pub fn runs(&self) -> usize {
        self.slots() / self.run
    }

    /// Bytes of codes per run of one moment.
    pub fn code_bytes(&self) -> usize {
        if self.state.bits() == 4 { self.run / 2 } else { self.run }
    }

    pub fn unrolls(&self) -> bool {
        fits_registers(self.slots(), self.warp)
    }

    pub fn has_master(&self) -> bool {
        self.weights == WeightFormat::Master && self.dtype != DType::F32
    }
}

/// Where this unit's run number `run` starts in the parameter.
#[cube]
pub fn position(run: usize, #[comptime] variant: Variant) -> usize {
    let warp = comptime![variant.warp];
    let block = ABSOLUTE_POS / warp * comptime![variant.block_size];
    block + (run * warp + ABSOLUTE_POS % warp) * comptime![variant.run]
}

/// The threshold of an element of the run from `first` on. No run crosses the end of a period.
#[cube]
pub fn threshold_at(phase: u32, first: usize, element: usize) -> u32 {
    threshold(threshold(phase, first), element)
}

/// A byte as a two's complement number of `bits` bits.
#[cube]
pub fn sign_extend(code: u32, #[comptime] bits: u32) -> i32 {
    let sign = comptime![1u32 << (bits - 1)];
    (code ^ sign) as i32 - comptime![sign as i32]
}
