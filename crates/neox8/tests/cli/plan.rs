//! `neox8 plan`, and measured memory.
