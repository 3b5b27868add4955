//! Import and export, against files and logits from transformers.

mod config;
mod export;
mod gguf;
mod import;
mod support;
mod tensors;
mod tokenizer;
