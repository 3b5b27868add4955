//! The pieces of `config.json` that families share.

pub(crate) mod keys;
pub(crate) mod rope;
pub(crate) mod windows;

pub(crate) const FILE: &str = "config.json";
