//! The memory that a run holds, by category and by phase.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Phase;

/// A run's peak memory in bytes, split by what it is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryUse {
    /// The weights that the model computes with.
    pub weights: u64,
    /// FP32 master copies, or the corrections that stand in for them.
    pub master: u64,
    /// A whole step's gradients.
    pub gradients: u64,
    /// The optimizer's moments, with their scales.
    pub optimizer: u64,
    /// What a step holds beyond those at its fullest. Gradients that come late take the room of
    /// activations that have gone, and that room counts as theirs.
    pub activations: u64,
    /// The program, the tokenizer, position tables, and what the allocator holds unused.
    pub other: u64,
}

impl MemoryUse {
    /// Each category by its name in JSON.
    pub fn categories(&self) -> [(&'static str, u64); 6] {
        [
            ("weights", self.weights),
            ("master", self.master),
            ("gradients", self.gradients),
            ("optimizer", self.optimizer),
            ("activations", self.activations),
            ("other", self.other),
        ]
    }

    /// The peak: resident memory on a CPU, and what the allocator reserves on a GPU.
    pub fn total(&self) -> u64 {
        self.categories().iter().fold(0, |total, &(_, bytes)| total.saturating_add(bytes))
    }

    /// All but [`other`](Self::other).
    pub fn tensors(&self) -> u64 {
        Self { other: 0, ..*self }.total()
    }

    /// With all that `total` leaves over as [`other`](Self::other).
    pub fn filled_to(self, total: u64) -> Self {
        Self { other: total.saturating_sub(self.tensors()), ..self }
    }
}

/// The most bytes in use in each phase, without the program and what the allocator holds unused.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PhasePeaks(pub BTreeMap<Phase, u64>);

impl PhasePeaks {
    /// That of the fullest phase.
    pub fn highest(&self) -> u64 {
        self.0.values().copied().max().unwrap_or(0)
    }

    /// Takes note that `phase` has held so many `bytes`.
    pub fn raise(&mut self, phase: Phase, bytes: u64) {
        let peak = self.0.entry(phase).or_default();
        *peak = bytes.max(*peak);
    }
}
