//! Evaluation and text generation with a GPT-NeoX model.
