//! The GPT-NeoX training loop, checkpoints and metrics
