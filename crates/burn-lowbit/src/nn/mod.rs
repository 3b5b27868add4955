//! The layers of a transformer as ordinary Burn modules, over fused kernels with hand-written
//! backward passes.
//!
//! They compute in the type of their parameters, which [`LowbitConfig`](crate::LowbitConfig) sets,
//! and keep in FP32 what 16 bits would spoil. So a model that is made of them casts nothing.
//!
//! ```
//! use burn::tensor::{Device, Int, Tensor};
//! use burn_lowbit::nn::*;
//!
//! let device = Device::flex().autodiff();
//! let embedding = EmbeddingConfig::new(1000, 64).init(&device);
//! let norm = NormConfig::new(64).init(&device);
//! let attention = AttentionConfig::new(64, 4).init(&device);
//! let sequences = Sequences::new(0..3, Some(&RotaryTable::new(3, 16, 1e4, &device)));
//!
//! let x = embedding.forward(Tensor::<2, Int>::from_data([[1, 2, 999]], &device));
//! let (normalized, x) = norm.branch(x);
//! let x = attention.dense.forward_onto(attention.mix(normalized, &sequences, None), x);
//! let targets = Tensor::<2, Int>::from_data([[2, 999, 7]], &device);
//! let gradients = LossHead::tied(&embedding).loss(x, targets).backward();
//! assert!(embedding.weight.param().grad(&gradients).is_some());
//! ```

mod attention;
mod embedding;
mod int8;
mod linear;
mod lora;
mod loss_head;
mod norm;
mod rows;
mod sequences;
mod stable_embedding;
mod weight;

pub use attention::{Attention, AttentionConfig};
pub use embedding::{Embedding, EmbeddingConfig};
pub(crate) use int8::FROZEN_CONTAINER;
pub use int8::{FrozenLinear, FrozenWeight, Int8, Int8Config, Int8Linear, OUTLIER_THRESHOLD};
pub use linear::{Linear, LinearConfig};
pub use lora::{Lora, LoraConfig, SplitLora};
pub use loss_head::{LossHead, LossHeadConfig};
pub use lowbit_kernels::{
    Activation, Addends, Boundaries, Chunks, Coded, Dropout, KeyValueCache, Operand, Pairs, Piece,
    Pieces, RandomKey, RotaryTable, Standard, activate, add, dropout, gate,
};
pub use norm::{Norm, NormConfig};
pub use sequences::Sequences;
pub(crate) use stable_embedding::CONTAINER as STABLE_CONTAINER;
pub use stable_embedding::{StableEmbedding, StableEmbeddingConfig};
pub use weight::Weight;
