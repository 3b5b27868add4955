//! Import and export, against files and logits from transformers.

mod config;
mod export;
mod import;
mod support;
mod tensors;
mod tokenizer;
