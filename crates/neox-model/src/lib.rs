//! The GPT-NeoX language model as Burn modules.
//!
//! Parameters have the names and layouts of transformers' `GPTNeoXForCausalLM`, less its
//! `gpt_neox.` prefix. Activations are `[tokens, hidden]`, a batch's sequences one after another.

mod backward;
mod block;
mod init;
mod layers;
mod model;
mod sampling;
mod tokens;

pub use backward::Pass;
pub use lowbit_kernels::RandomKey;
pub use model::{GptNeox, parameter_count};
pub use sampling::Sampling;
pub use tokens::TokenBatch;
