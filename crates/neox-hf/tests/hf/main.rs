//! Import and export, against files and logits from transformers.

mod config;
mod export;
mod families;
mod gguf;
mod import;
mod support;
mod tensors;
mod tokenizer;
