//! One decoder for GPT-NeoX and every other family, made of burn-lowbit's layers.
//!
//! [`GptNeoxConfig`] builds it from [neox-config's list](neox_config::Model::parameters) of its
//! parameters. Activations are `[tokens, hidden]`, a batch's sequences one after another.

mod block;
mod build;
mod codes;
mod context;
mod decoder;
mod ends;
mod init;
mod inspect;
mod model;
pub mod optimizer;
mod positions;
mod stages;
mod tokens;

pub use build::{GptNeoxConfig, adapters};
pub use burn_lowbit::nn::RandomKey;
pub use burn_lowbit::pass::Executor;
pub use codes::stored_codes;
pub use decoder::{Decoder, TextId};
pub use ends::Scored;
pub use init::Initializer;
pub use model::GptNeox;
pub use stages::Stage;
pub use tokens::TokenBatch;
