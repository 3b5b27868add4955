//! Every later release must pass this with the fixture as it is. A new version gets a new fixture.

use std::fs;
use std::path::Path;

use serde_json::Value;

use super::copy;
use crate::{Printed, Project, assert_names};

const CORRECTED: &str = "began in an earlier release, and goes on corrected";

impl Project {
    /// With the runs of runs-v1 too, each in the folder of its name.
    pub fn with_stored_runs() -> Self {
        let project = Self::with_stored_run();
        copy(
            &Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/runs-v1"),
            project.0.path(),
        );
        project
    }

    /// Has `run` resume a stored run by its first command, and returns its notes.
    #[track_caller]
    pub fn resume_stored(&self, name: &str, run: impl FnOnce(&str) -> Printed) -> String {
        let notes = run(&self.stored_command(name)).stderr;
        assert_names(&notes, &[&format!("resumed from {name}/global_step6")]);
        assert!(!notes.contains("changed"), "{notes}");
        self.assert_as_unbroken(name, &["lr"], 1e-12);
        notes
    }

    fn stored_command(&self, name: &str) -> String {
        let commands = String::from_utf8(self.read("commands.txt")).unwrap();
        let mut lines = commands.lines().map(|line| line.splitn(3, ' ').collect::<Vec<_>>());
        let flags = lines.find(|line| line[0] == name).unwrap()[2];
        format!("train v1.yml --device cpu --out {name} {flags}")
    }

    /// Compares a resumed run's figures with those that its release gave without a stop.
    #[track_caller]
    pub fn assert_as_unbroken(&self, name: &str, keys: &[&str], bound: f64) {
        for key in keys {
            let gaps = self.gaps_to_unbroken(name, key);
            assert!(gaps.iter().all(|&gap| gap <= bound), "{key} of {name} is off by {gaps:?}");
        }
    }

    /// For each row that has `key`, relative to the unbroken run's figure.
    #[track_caller]
    fn gaps_to_unbroken(&self, name: &str, key: &str) -> Vec<f64> {
        let unbroken = String::from_utf8(self.read(&format!("{name}/unbroken.jsonl"))).unwrap();
        let rows = unbroken.lines().map(|row| serde_json::from_str::<Value>(row).unwrap());
        let expected: Vec<_> = rows.filter_map(|row| row[key].as_f64()).collect();
        let actual = self.column(name, key);
        assert!(
            !actual.is_empty() && actual.len() == expected.len(),
            "{key} of {name}: {actual:?}"
        );
        let gap = |(a, b): (f64, f64)| if a == b { 0.0 } else { (a / b - 1.0).abs() };
        actual.into_iter().zip(expected).map(gap).collect()
    }

    /// Saved again before any step, its tensors are the stored bytes, however today's kernels round.
    #[track_caller]
    fn assert_restored_exactly(&self, name: &str, train: &str) {
        let again = "--set extra_save_iters=[3] --set exit_interval=4";
        self.run(&format!("{train} --set load={name} --set save={name}-again {again}"));
        for file in ["model", "optimizer"].map(|it| format!("global_step3/{it}.safetensors")) {
            let [stored, saved] = ["", "-again"].map(|it| self.read(&format!("{name}{it}/{file}")));
            assert!(stored == saved, "{file} of {name}");
        }
    }

    /// Resumes a run from its third step of six by `train`.
    ///
    /// The first loss shows the weights, and the later ones the optimizer's state.
    #[track_caller]
    fn resume_halfway(&self, name: &str, train: &str) {
        let is_sensitive = ["pairs", "lean", "lora"].contains(&name);
        if is_sensitive {
            self.assert_restored_exactly(name, train);
            let control = format!("{name}-without-momentum");
            copy(&self.path(name), &self.path(&control));
            self.run(&format!("{train} --out {control} --set optimizer.params.betas=[0,0.95]"));
            let gaps = self.gaps_to_unbroken(&control, "loss");
            assert!(gaps.iter().any(|&gap| gap > 10.0 * MAGNIFIED), "{control}: {gaps:?}");
        }
        let notes = self.run(&format!("{train} --out {name}")).stderr;
        assert_names(&notes, &[&format!("resumed from {name}/global_step3")]);
        assert!(!notes.contains("changed"), "{notes}");
        self.assert_as_unbroken(name, &["step", "lr"], ROUNDING);
        self.assert_as_unbroken(name, &["loss"], if is_sensitive { MAGNIFIED } else { ROUNDING });
        assert!(self.gaps_to_unbroken(name, "loss")[3] <= ROUNDING, "the first loss of {name}");
        self.run(&format!("export {name} --step 3 --to {name}-hf"));
    }
}

/// Validation is left out: it took other samples each time.
pub const UNCORRECTED: [&str; 4] = ["step", "loss", "test_loss", "loss_scale"];
/// Another processor or a later kernel may round otherwise.
pub const ROUNDING: f64 = 2e-4;
/// DPO's loss is a small difference of large sums, and INT8 moves values by whole codes. Both magnify that
/// within two updates, though to less than a tenth of what lost state would do.
const MAGNIFIED: f64 = 1e-3;

#[test]
fn a_checkpoint_of_version_1_resumes_as_its_run_went_on() {
    let project = Project::with_stored_run();
    fs::copy(project.path("unbroken/metrics.jsonl"), project.path("run/unbroken.jsonl")).unwrap();
    let printed = project.run("train v1.yml --out run");
    assert_names(&printed.stderr, &["resumed from run/global_step6", "validation scores the same"]);
    assert!(!printed.stderr.contains("changed"), "{}", printed.stderr);
    project.assert_as_unbroken("run", &[&UNCORRECTED[..], &["lr"]].concat(), ROUNDING);
}

#[test]
fn every_stored_form_resumes_as_its_run_went_on() {
    let project = Project::with_stored_runs();
    for name in ["fp32", "bf16", "4bit", "bitsandbytes", "int8", "lora", "replicas", "parts"] {
        project.resume_stored(name, |line| project.run(line));
        project.assert_as_unbroken(name, &UNCORRECTED, ROUNDING);
        project.run(&format!("eval {name} --step 6 --data v1.jsonl --device cpu"));
    }
}

#[test]
fn runs_of_version_2_resume_as_they_went_on() {
    let project = Project::with_stored_run();
    copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/runs-v2"), project.0.path());
    for (name, flags) in [
        ("gemma3", ""),
        ("qwen2", "--set quantization.lora.rank=2 --set quantization.lora.base=float"),
        (
            "pairs",
            "--recipe dpo --data pairs.jsonl --chat-template plain --prompt-template {{q}}? \
             --set seq_length=null --set train_batch_size=2 --set split=1",
        ),
    ] {
        project.resume_halfway(name, &format!("train v2.yml --from {name}-base {flags}"));
    }
}

#[test]
fn runs_in_the_forms_that_came_with_version_3_resume_as_they_went_on() {
    let project = Project::with_stored_run();
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    copy(&fixtures.join("runs-v3"), project.0.path());
    fs::copy(fixtures.join("runs-v2/v2.yml"), project.path("v2.yml")).unwrap();
    let commands = include_str!("../../fixtures/runs-v3/commands.txt");
    for (name, flags) in commands.lines().map(|line| line.split_once(' ').unwrap()) {
        project.resume_halfway(name, &format!("train v2.yml --from base {flags}"));
    }
}

#[test]
fn stored_runs_on_prompts_go_on_corrected_with_their_schedules_and_say_so() {
    let project = Project::with_stored_runs();
    for (name, correction) in [
        ("prompts", "examples see only themselves"),
        ("epochs", "each comes once an epoch"),
        ("cut", "samples have 16 tokens, so that examples are whole"),
        ("refused", "reads its training data as its release did"),
        ("idle", "samples have 16 tokens, so that examples are whole"),
        ("labels", "the same files give other tokens or labels"),
    ] {
        // By way of a checkpoint of today's, which must remember how the run began.
        let halfway = |line: &str| {
            let first = project.run(&format!("{line} --set exit_interval=7"));
            let second = project.run(line).stderr;
            assert!(second.contains("global_step7") && !second.contains("changed"), "{second}");
            first
        };
        assert_names(&project.resume_stored(name, halfway), &[CORRECTED, correction]);
    }
}

#[test]
fn a_stored_run_tells_edited_files_from_corrected_tokens() {
    let project = Project::with_stored_runs();
    for (name, file) in [("fp32", "v1.jsonl"), ("cut", "ended.jsonl")] {
        let text = String::from_utf8(project.read(file)).unwrap();
        project.write(file, text.replacen('3', "4", 1));
        assert_names(&project.error(&project.stored_command(name), 2), &["files have changed"]);
    }
}

#[test]
fn a_checkpoint_of_version_1_evaluates_generates_and_exports() {
    let project = Project::with_stored_run();
    project.run("export run --to hf");
    for command in ["eval {} --data v1.jsonl", "generate {} --prompt 7 --max-tokens 8 --seed 1"] {
        let [ours, exported] = ["run", "hf"].map(|model| {
            project.run(&format!("{} --device cpu", command.replace("{}", model))).stdout
        });
        assert!(!ours.trim().is_empty());
        assert_eq!(ours, exported);
    }
}

#[test]
fn a_stored_run_by_epochs_keeps_its_finished_model_when_it_is_extended() {
    let project = Project::with_stored_runs();
    let longer =
        "--set train_epochs=4 --set override_lr_scheduler=true --set keep_last_n_checkpoints=1";
    project.run(&format!("{} {longer}", project.stored_command("finished")));
    // Two epochs of 19 samples had 2 x 2 micro batches of 7, and not 2 x 19 / 7.
    assert_eq!(project.saved_steps("finished"), [4, 8]);
}

#[test]
fn a_stored_comparison_goes_on() {
    let project = Project::with_stored_runs();
    let printed = project.run("compare v1.yml --out comparison --variant fp32 --variant fp16-8bit");
    assert_names(&printed.stderr, &["resumed from comparison/fp16-8bit/global_step6", CORRECTED]);
}
