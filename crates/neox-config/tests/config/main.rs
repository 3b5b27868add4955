//! neox-config through its public API.

mod data;
mod errors;
mod files;
mod formats;
mod generation;
mod invariants;
mod limits;
mod model;
mod older_keys;
mod overrides;
mod parallel;
mod paths;
mod properties;
mod recipes;
mod resolution;
mod rules;
mod shipped;
mod start;

use neox_config::{Config, Error, Run, Sources};

/// The least that resolves, given data and a tokenizer.
const TINY: &str = "\
num_layers: 2
hidden_size: 64
num_attention_heads: 4
seq_length: 32
max_position_embeddings: 32
optimizer: {type: Adam, params: {lr: 0.01}}
train_micro_batch_size_per_gpu: 4
train_iters: 100
";

/// Data, a tokenizer, and the `--set` arguments that `set` lists between spaces.
fn flags(set: &str) -> Sources {
    Sources {
        set: set.split_whitespace().map(str::to_owned).collect(),
        data: vec!["corpus.txt".into()],
        tokenizer: Some("bytes".into()),
        ..Sources::default()
    }
}

/// [`TINY`] with further lines.
fn load(lines: &str, sources: &Sources) -> Result<Config, Error> {
    Config::load_text("tiny.yml", &format!("{TINY}{lines}"), sources)
}

fn resolve(lines: &str, sources: &Sources) -> Result<Run, Error> {
    load(lines, sources)?.run()
}

#[track_caller]
fn run_with(set: &str) -> Run {
    resolve("", &flags(set)).unwrap()
}

/// The keys that the run reports as without effect, as its note lists them.
#[track_caller]
fn idle_keys(set: &str) -> String {
    let notes = run_with(set).notes;
    let list = notes.iter().find_map(|note| note.strip_prefix("keys without effect on this run: "));
    list.unwrap_or_default().to_owned()
}

#[track_caller]
fn assert_error<T: std::fmt::Debug>(result: Result<T, Error>, parts: &[&str]) {
    let message = result.expect_err(&parts.join(" ")).to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in {message:?}");
    }
}
