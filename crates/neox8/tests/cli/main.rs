//! The `neox8` binary, run as a user runs it.

mod browser;
mod changed_data;
mod compare;
mod data;
mod data_files;
mod devices;
mod errors;
mod escapes;
mod examples;
mod finetune;
mod in_backward;
mod lean;
mod models;
mod older_configs;
mod optimizers;
#[cfg(feature = "mpi")]
mod parallel;
mod pipes;
mod plan;
mod precision;
mod preferences;
mod profiling;
mod prompt_forms;
mod recipes;
mod reference_data;
mod report;
mod resume;
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod simulated_cuda;
mod survival;
mod tensorboard;
mod training;
mod tutorial;
mod upstream_configs;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// Just wide enough for 8-bit state, with everything on that a resume has to get right.
const CONFIG: &str = "
num_layers: 2
hidden_size: 64
num_attention_heads: 2
intermediate_size: 64
seq_length: 16
max_position_embeddings: 16
pos_emb: rotary
hidden_dropout: 0.1
attention_dropout: 0.1
checkpoint_activations: true
use_bnb_optimizer: true
optimizer: {type: Adam, params: {lr: 1.0e-2}}
fp16: {enabled: true, initial_scale_power: 10}
train_micro_batch_size_per_gpu: 2
gradient_accumulation_steps: 2
train_iters: 20
lr_decay_iters: 20
lr_decay_style: cosine
warmup: 0.1
split: '8,1,1'
eval_interval: 5
eval_iters: 1
log_interval: 5
tokenizer_type: CharLevelTokenizer
data_path: corpus.jsonl
";

/// A scratch folder with `tiny.yml` and `corpus.jsonl` in it.
struct Project(TempDir);

impl Project {
    fn new() -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        let document = |n: u32| {
            format!("{{\"text\": \"{n} times {n} is {}, and so on and so on.\"}}\n", n * n)
        };
        project.write("corpus.jsonl", (0..200).map(document).collect::<String>());
        project.write("tiny.yml", CONFIG);
        project
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// `line` is split at spaces. Commands that take a device get the CPU unless they name one.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_neox8"));
        command
            .args(line.split_whitespace())
            .current_dir(self.0.path())
            .env("NEOX8_CACHE", self.path("cache"));
        let takes_device = ["train", "demo", "compare"].iter().any(|name| line.starts_with(name));
        if takes_device && !line.contains("--device") {
            command.args(["--device", "cpu"]);
        }
        command
    }

    #[track_caller]
    fn run(&self, line: &str) -> Printed {
        finish(&mut self.command(line), 0)
    }

    /// The one error message of a command that must exit with `code`.
    #[track_caller]
    fn error(&self, line: &str, code: i32) -> String {
        let stderr = finish(&mut self.command(line), code).stderr;
        assert_eq!(stderr.matches("error:").count(), 1, "{stderr}");
        stderr[stderr.find("error:").unwrap()..].to_owned()
    }

    /// The rows of a run's metrics, less what depends on the machine.
    fn metrics(&self, run: &str) -> Vec<Value> {
        let text = String::from_utf8(self.read(&format!("{run}/metrics.jsonl"))).unwrap();
        let row = |line| {
            let mut row: Value = serde_json::from_str(line).unwrap();
            if row.get("loss").is_some() {
                for key in ["tokens_per_s", "peak_bytes"] {
                    assert!(
                        row.as_object_mut().unwrap().remove(key).unwrap().as_f64().unwrap() > 0.0
                    );
                }
            }
            row
        };
        text.lines().map(row).collect()
    }

    /// One number from each row that has it.
    fn column(&self, run: &str, key: &str) -> Vec<f64> {
        self.metrics(run).iter().filter_map(|row| row[key].as_f64()).collect()
    }

    /// The largest relative difference between two runs' losses, and between their gradient norms.
    #[cfg(any(feature = "cuda", feature = "mpi"))]
    fn gaps(&self, run: &str, reference: &str) -> [f64; 2] {
        for key in ["step", "lr", "loss_scale"] {
            assert_eq!(self.column(run, key), self.column(reference, key), "{key} of {run}");
        }
        [&["loss", "valid_loss", "test_loss"][..], &["grad_norm"]].map(|keys| {
            let [ours, theirs] = [run, reference]
                .map(|run| keys.iter().flat_map(|key| self.column(run, key)).collect::<Vec<_>>());
            assert_eq!(ours.len(), theirs.len(), "{keys:?} of {run}");
            let gaps = ours.iter().zip(theirs).map(|(ours, theirs)| (ours / theirs - 1.0).abs());
            gaps.max_by(f64::total_cmp).unwrap()
        })
    }
}

struct Printed {
    stdout: String,
    stderr: String,
}

#[track_caller]
fn finish(command: &mut Command, code: i32) -> Printed {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(code), "{command:?}\n{stdout}{stderr}");
    assert!(!stderr.contains("panicked"), "{stderr}");
    Printed { stdout, stderr }
}

/// No value is further than `bound` from the one expected.
#[track_caller]
fn assert_near(actual: &[f64], expected: &[f64], bound: f64) {
    assert_eq!(actual.len(), expected.len());
    let gap = actual.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f64::total_cmp);
    assert!(gap.is_some_and(|gap| gap < bound), "{actual:?} is {gap:?} from {expected:?}");
}

#[track_caller]
fn assert_names(message: &str, words: &[&str]) {
    for word in words {
        assert!(message.contains(word), "{word:?} is not in: {message}");
    }
}
