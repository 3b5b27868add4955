//! The GPT-NeoX model as Burn modules
