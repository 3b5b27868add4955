//! Tests of the public API.

mod cache;
mod corpus;
mod inputs;
mod orders;
mod preprocess;
mod samples;
mod support;
mod tokenizer;
mod upstream;
