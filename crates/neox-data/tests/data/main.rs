//! Tests of the public API.

mod cache;
mod chat_templates;
mod corpus;
mod examples;
mod folders;
mod inputs;
mod invariants;
mod limits;
mod migration;
mod nested;
mod orders;
mod pairs;
mod preprocess;
mod properties;
mod records;
mod samples;
mod sentencepiece;
mod shapes;
mod spans;
mod support;
mod tables;
mod tiktoken;
mod tokenizer;
mod upstream;
