//! How each kernel divides its work, for a card and a size of head.

use burn::tensor::DType;
use cubecl::ir::features::MmaConfig;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::Client;

use crate::is_fusable_head;
use crate::special::is_hopper;

pub const WARP: usize = 32;
/// The side of the blocks that a warp multiplies.
pub const BLOCK: usize = 16;
/// Elements per load.
pub const VECTOR: usize = 8;
/// The columns of a panel, in which Hopper lays out shared memory.
pub const PANEL: usize = 64;
/// For `ldmatrix`, rows lie this many elements further apart in shared memory than they are long, so
/// that it meets no bank twice.
const SKEW: usize = 8;
/// Above this size a head leaves `mma` few registers for anything else.
const ROOMY_HEAD: usize = 80;
/// Above this size its sums leave none for the warp's own rows, which then stay in shared memory.
const WIDEST_HELD_HEAD: usize = 128;

/// How a warp multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Cores {
    /// Hopper's `wgmma`, with three other warps.
    Grouped,
    /// `mma.m16n8k16`, from Ampere on.
    Deep,
    /// Two of Turing's `mma.m16n8k8`.
    Shallow,
}

/// What one launch computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Pass {
    Output,
    Queries,
    KeysAndValues,
    Keys,
    Values,
}

/// What a kernel is specialised on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub(super) cores: Cores,
    pub(super) is_bf16: bool,
    pub(super) head_size: usize,
    pub(super) pass: Pass,
    warps: usize,
    /// Rows that stream through shared memory at a time.
    pub(super) tile: usize,
    /// The bytes of shared memory that a cube may have.
    shared: usize,
}

impl Plan {
    /// That of the forward pass, or why the kernels do not apply.
    pub fn of(client: &Client, dtype: DType, head_size: usize) -> Result<Self, &'static str> {
        let (cores, shared) =
            (cores(client, dtype)?, client.properties().hardware.max_shared_memory_size);
        is_fusable_head(head_size)
            .then(|| Self::new(cores, dtype, head_size, shared))
            .ok_or("the fused kernel takes heads whose size is a multiple of 16, up to 256")
    }

    pub(super) fn new(cores: Cores, dtype: DType, head_size: usize, shared: usize) -> Self {
        let (is_bf16, pass) = (dtype == DType::BF16, Pass::Output);
        Self { cores, is_bf16, head_size, pass, warps: 0, tile: 0, shared }.for_pass(pass)
    }

    pub(super) fn for_pass(self, pass: Pass) -> Self {
        if self.is_grouped() { self.in_groups(pass) } else { self.in_warps(pass) }
    }

    /// The gradients of keys and values take a launch each where registers cannot hold both.
    pub(super) fn key_passes(self) -> &'static [Pass] {
        let widest = if self.is_grouped() { WIDEST_HELD_HEAD } else { ROOMY_HEAD };
        if self.head_size <= widest { &[Pass::KeysAndValues] } else { &[Pass::Keys, Pass::Values] }
    }

    /// The fastest on an H100, at 2048 positions.
    fn in_groups(self, pass: Pass) -> Self {
        let (warps, tile) = match (pass, self.head_size) {
            (Pass::KeysAndValues, ..=64) => (4, 48),
            (Pass::Output, ..=64) | (Pass::KeysAndValues, _) | (Pass::Queries, 65..=128) => (4, 64),
            (Pass::Output, 97..=128) => (4, 32),
            (Pass::Queries | Pass::Keys, 129..) => (8, 32),
            _ => (8, 64),
        };
        Self { pass, warps, tile, ..self }
    }

    /// The gradient of the scores needs a second set of them, so wide heads get less of a tile there.
    /// It also needs a second set of own rows, for which Turing has room only with half the warps.
    fn in_warps(self, pass: Pass) -> Self {
        let has_two_sets = !matches!(pass, Pass::Output | Pass::Values);
        let blocks = match (self.head_size, has_two_sets) {
            (..=64, _) | (..=ROOMY_HEAD, false) => 4,
            (..=ROOMY_HEAD, true) | (..=WIDEST_HELD_HEAD, false) => 2,
            _ => 1,
        };
        let plan = Self { pass, warps: 4, tile: blocks * BLOCK, ..self };
        let vectors = 2 * (plan.staged_vectors() + plan.parked_vectors());
        let fits = !has_two_sets || 16 * (vectors + plan.units()) <= self.shared;
        Self { warps: if fits { 4 } else { 2 }, ..plan }
    }

    pub(super) fn is_grouped(&self) -> bool {
        self.cores == Cores::Grouped
    }

    /// Whether a warp keeps its own rows in registers.
    pub(super) fn holds_rows(&self) -> bool {
        !self.is_grouped() && self.head_size <= WIDEST_HELD_HEAD
    }

    /// The rows that a cube owns.
    pub(super) fn rows(&self) -> usize {
        self.warps * BLOCK
    }

    pub(super) fn units(&self) -> usize {
        self.warps * WARP
    }

    /// Vectors per row.
    pub(super) fn vectors(&self) -> usize {
        self.head_size / VECTOR
    }

    /// The vectors of shared memory that a row takes.
    pub(super) fn pitch(&self) -> usize {
        let skewed = self.head_size + SKEW;
        (if self.is_grouped() { self.head_size.next_multiple_of(PANEL) } else { skewed }) / VECTOR
    }

    /// Loads per unit that fetch so many rows.
    pub(super) fn loads(&self, rows: usize) -> usize {
        (rows * self.vectors()).div_ceil(self.units())
    }

    /// The most rows that a stage fetches at once.
    pub(super) fn staged_rows(&self) -> usize {
        if self.holds_rows() { self.rows().max(self.tile) } else { self.tile }
    }

    /// A stage's shared memory: two tiles in turn, or one whose last load may run past the last row.
    pub(super) fn staged_vectors(&self) -> usize {
        let loaded = (self.loads(self.staged_rows()) * self.units()).div_ceil(self.vectors());
        (if self.is_grouped() { 2 * self.tile } else { loaded }) * self.pitch()
    }

    /// The shared memory for one set of the cube's own rows.
    pub(super) fn parked_vectors(&self) -> usize {
        if self.holds_rows() { 1 } else { self.rows() * self.pitch() }
    }
}

fn cores(client: &Client, dtype: DType) -> Result<Cores, &'static str> {
    let matmul = &client.features().matmul;
    let with = |kind| {
        let (input, cd_type) = (ElemType::Float(kind), ElemType::Float(FloatKind::F32));
        let has = |k| {
            let config = MmaConfig { a_type: input, b_type: input, cd_type, m: 16, n: 8, k };
            matmul.mma.contains(&config) && matmul.ldmatrix.contains(&input)
        };
        let deep = if is_hopper(client) { Cores::Grouped } else { Cores::Deep };
        let found = [(16, deep), (8, Cores::Shallow)].into_iter().find(|&(k, _)| has(k));
        let lacking = "the fused kernel takes NVIDIA's tensor cores, from Turing on, under CUDA";
        found.map(|(_, cores)| cores).ok_or(lacking)
    };
    match dtype {
        DType::F16 => with(FloatKind::F16),
        DType::BF16 => with(FloatKind::BF16),
        _ => with(FloatKind::F16).and(Err("the fused kernel takes FP16 or BF16")),
    }
}
