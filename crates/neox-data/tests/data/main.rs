//! Tests of the public API.

mod cache;
mod corpus;
mod preprocess;
mod samples;
mod support;
mod tokenizer;
mod upstream;
