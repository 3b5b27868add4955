//! Fused training operations as Burn backend extensions
