//! 8-bit optimizers and mixed precision for Burn
