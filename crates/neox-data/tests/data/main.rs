//! Tests of the public API.

mod cache;
mod corpus;
mod inputs;
mod invariants;
mod limits;
mod orders;
mod preprocess;
mod properties;
mod samples;
mod spans;
mod support;
mod tokenizer;
mod upstream;
