//! The frozen model that the checkpoints of a LoRA run share.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use super::signals::Running;
use crate::{Project, assert_names};

const LORA: &str = "train tiny.yml --from base --set quantization.lora.rank=2 --set train_iters=4 \
                    --set eval_iters=0 --set checkpoint_factor=1";

fn frozen(run: &str, step: u64) -> String {
    format!("{run}/global_step{step}/frozen.safetensors")
}

impl Project {
    fn with_a_base_to_adapt() -> Self {
        let project = Self::new();
        project.run("train tiny.yml --out base --set train_iters=1 --set eval_iters=0");
        project
    }

    fn with_half_a_lora_run() -> Self {
        let project = Self::with_a_base_to_adapt();
        project.run(&format!("{LORA} --out run --set exit_interval=2"));
        project
    }

    fn links_to_frozen(&self, run: &str) -> Vec<u64> {
        let links = |step| self.path(&frozen(run, step)).symlink_metadata().unwrap().nlink();
        self.saved_steps(run).into_iter().map(links).collect()
    }
}

#[test]
fn a_run_holds_its_frozen_model_once_and_each_checkpoint_stands_alone() {
    let project = Project::with_half_a_lora_run();
    let branch = project.run(&format!("{LORA} --out branch --set load=run/global_step2"));
    assert_names(&branch.stderr, &["resumed from run/global_step2"]);
    fs::remove_dir_all(project.path("base")).unwrap();
    project.run(&format!("{LORA} --out run --set keep_last_n_checkpoints=3"));
    assert_eq!(["run", "branch"].map(|run| project.links_to_frozen(run)), [[3; 3]; 2]);
    assert!(project.tensors("run") == project.tensors("branch"));
    assert!(project.read(&frozen("run", 4)).len() > 10 * project.tensors("run")[0].len());

    let score =
        |model| project.run(&format!("eval {model} --data corpus.jsonl --max-samples 2")).stdout;
    let before = score("run");
    fs::rename(project.path("run/global_step4"), project.path("alone")).unwrap();
    fs::remove_dir_all(project.path("run")).unwrap();
    assert_eq!(score("alone"), before);
}

#[test]
fn neither_a_symbolic_link_nor_a_file_in_another_precision_is_shared() {
    let project = Project::with_half_a_lora_run();
    let second = project.path(&frozen("run", 2));
    fs::remove_file(&second)
        .and_then(|()| symlink(project.path(&frozen("run", 1)), second))
        .unwrap();
    project.run(&format!("{LORA} --out run --set exit_interval=3"));
    let resume = LORA.replace("--from base", "--out run");
    project.run(&format!("{resume} --set no_load_optim=true --set fp16=null"));
    assert!(!project.path(&frozen("run", 3)).is_symlink());
    assert_eq!(project.links_to_frozen("run"), [1; 4]);
}

#[test]
fn a_file_that_is_damaged_during_a_run_is_written_again_and_can_be_mended() {
    let project = Project::with_a_base_to_adapt();
    let endless =
        format!("{LORA} --out long --set train_iters=100000 --set checkpoint_factor=null");
    let mut running = Running::start(&project, &format!("{endless} --set extra_save_iters=[0,1]"));
    running.wait_for("saved long/global_step1");
    let mut bytes = project.read(&frozen("long", 1));
    *bytes.last_mut().unwrap() ^= 1;
    project.write(&frozen("long", 1), bytes);
    while project.read("long/metrics.jsonl").split(|&it| it == b'\n').count() < 3 {
        std::thread::yield_now();
    }
    running.send("USR1");
    assert_names(&running.wait_for("is damaged"), &[&frozen("long", 1)]);
    assert_eq!(running.final_signal(), None);
    assert_eq!(project.links_to_frozen("long"), [2, 2, 1]);

    let first = "generate long --step 0 --prompt 1 --max-tokens 1";
    assert_names(&project.error(first, 2), &[&frozen("long", 0), "checksum"]);
    let last = frozen("long", project.saved_steps("long")[2]);
    fs::copy(project.path(&last), project.path(&frozen("long", 1))).unwrap();
    project.run(first);
}
