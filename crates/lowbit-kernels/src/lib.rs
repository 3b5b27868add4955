//! Fused training operations as Burn backend extensions.
//!
//! Every operation takes FP32, FP16 or BF16 tensors of any layout, computes in FP32, and rounds
//! once on the way out. A folder holds one kernel: `mod.rs` has its trait and its tensor
//! function, `host.rs` the vectorised, threaded code for Flex, and `cube.rs` the code for every
//! CubeCL runtime. [`linear`], [`causal_attention`], [`linear_cross_entropy`] and [`embedding`]
//! are composed once from those kernels, with hand-written backward passes.
//!
//! [`int8_matmul`] multiplies through 8-bit codes, and [`frozen_linear`] by an [`Int8Matrix`].
//! An [`Operand`] may be such a matrix or an [`Nf4Matrix`], which products of floats decode as they go.
//!
//! [`Gate::step`] is the fused update of one parameter, for any of [`lowbit_spec`]'s rules and
//! formats. A [`Sampler`] finds what such an update loses to rounding.
//!
//! [`Ranks`] is a group of processes that sum and gather their tensors. A [`Graph`] replays many
//! launches as one.
//!
//! An operation that works in place does so only when nothing else refers to the tensor, and
//! works on a copy otherwise.

mod activation;
mod addends;
mod attention;
mod autodiff;
mod backward;
mod blockwise;
mod coded;
mod collective;
mod cross_entropy;
#[cfg(feature = "cubecl")]
mod cube;
#[cfg(feature = "cuda")]
pub mod cuda;
mod elementwise;
mod embedding;
mod excerpt;
mod flat;
mod fork;
#[cfg(feature = "cubecl")]
mod fusion;
mod graph;
mod grouped;
pub mod high_water;
mod host;
mod int8;
mod invariance;
mod linear;
mod loss_head;
mod matmul;
mod nf4;
mod norm;
mod operand;
mod optimizer;
mod optional;
#[cfg(all(test, feature = "cuda"))]
mod ptx;
mod random;
mod reduce;
mod rotary;
mod soft_cap;
#[cfg(feature = "cubecl")]
mod softmax;
#[cfg(feature = "cubecl")]
mod special;
mod support;

pub use activation::{Activation, activate, gate};
pub use addends::Addends;
pub use attention::{
    AttentionTiles, Boundaries, Heads, KeyValueCache, Piece, Pieces, Placement, Reach, Scoring,
    causal_attention, is_fusable_head, map_queries_and_keys,
};
pub use backward::backward_from;
pub use blockwise::{BLOCK_SIZE, DynamicMap, Quantized, dequantize, quantize};
pub use coded::{Coded, rows_per_band};
pub use collective::{Alone, Collective, Pending, Ranks, linear_map, nccl_wait, over_nccl};
pub use elementwise::{accumulate, add, convert, dropout, padded};
pub use embedding::embedding;
pub use flat::{Flat, moved};
pub use graph::Graph;
pub use grouped::ungroup_heads;
pub use host::product::host_favors_bf16;
pub use int8::{Int8Matrix, MAX_INT8_DEPTH, frozen_linear, int8_matmul};
pub use invariance::batch_invariant;
pub use linear::{Arithmetic, LinearProduct, linear, linear_fork, mixed_linear};
pub use loss_head::{Chunks, Logits, Pairs, linear_cross_entropy, linear_preference_loss};
pub use matmul::{matmul, matmul_accumulate};
pub use nf4::{NF4_LEVELS, Nf4Matrix};
pub use norm::{Norm, Standard, normalize, normalize_fork};
pub use operand::{Lender, Operand};
pub use optimizer::{
    Fp16Range, Gate, Grain, Layout, ParameterState, Rounding, Sample, Sampler, Step, VectorUpdate,
};
pub use random::{Dropout, RandomKey};
pub use reduce::{SquareSums, column_sums};
pub use rotary::{RotaryTable, rotary};
pub use soft_cap::soft_cap;
pub use support::{
    among_workers, device_name, has_kernels, is_gpu, memory_capacity, slow_attention, slow_int8,
    slow_products, supports_dtype,
};
