//! Reads and writes transformers' GPTNeoXForCausalLM folders.
