//! The GPT-NeoX language model as Burn modules.
//!
//! Parameters have the names and layouts of transformers' `GPTNeoXForCausalLM`, less its
//! `gpt_neox.` prefix. Activations are `[tokens, hidden]`, a batch's sequences one after another.

mod attention;
mod backward;
mod block;
mod context;
mod decoder;
mod init;
mod int8;
mod layers;
mod linear;
mod model;
mod parameters;
mod parts;
mod probe;
mod sequences;
mod tokens;

pub use backward::Pass;
pub use decoder::Decoder;
pub use int8::{LORA_SUFFIXES, SCALES_SUFFIX, linear_shapes};
pub use lowbit_kernels::RandomKey;
pub use model::{GptNeox, loss_chunk};
pub use parameters::{parameter_count, parameter_shapes};
pub use parts::splits;
pub use tokens::TokenBatch;
