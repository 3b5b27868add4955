use std::fs;
use std::path::Path;

use super::{copy, files};
use crate::{Project, assert_names};

/// Two steps past the stored run's checkpoint.
const TRAIN: &str = "train v1.yml";

type Damage = fn(&Path);

const HARMS: [(&str, Damage); 3] = [
    ("truncated", |file| {
        let bytes = fs::read(file).unwrap();
        fs::write(file, &bytes[..bytes.len() / 2]).unwrap();
    }),
    ("flipped", |file| {
        let mut bytes = fs::read(file).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        fs::write(file, bytes).unwrap();
    }),
    ("removed", |file| fs::remove_file(file).unwrap()),
];

fn project_at_step_8() -> Project {
    let project = Project::with_stored_run();
    project.run(&format!("{TRAIN} --out run"));
    project
}

#[test]
fn each_damaged_file_is_named_and_kept_and_the_checkpoint_before_is_used() {
    let project = project_at_step_8();
    let names: Vec<_> = files(&project.path("run/global_step8")).into_keys().collect();
    assert_eq!(names.len(), 6);
    for (name, (how, harm)) in names.iter().flat_map(|name| HARMS.map(|harm| (name, harm))) {
        let run = format!("{how}-{}", name.display());
        let folder = project.path(&run);
        copy(&project.path("run"), &folder);
        harm(&folder.join("global_step8").join(name));
        let damaged = files(&folder.join("global_step8"));

        let printed = project.run(&format!("{TRAIN} --out {run}"));
        let report = format!("global_step8/{} is damaged", name.display());
        assert_names(&printed.stderr, &[&report, &format!("resumed from {run}/global_step6")]);
        assert!(project.tensors(&run) == project.tensors("run"), "{run}");
        assert_eq!(project.metrics(&run), project.metrics("run"));
        assert!(files(&folder.join("global_step8.superseded-1")) == damaged, "{run}");
    }
}

#[test]
fn with_no_whole_checkpoint_a_run_does_not_begin_anew() {
    let project = Project::with_stored_run();
    let names: Vec<_> = files(&project.path("run/global_step6")).into_keys().collect();
    for (name, (how, harm)) in names.iter().flat_map(|name| HARMS.map(|harm| (name, harm))) {
        let run = format!("{how}-{}", name.display());
        let folder = project.path(&run);
        copy(&project.path("run"), &folder);
        harm(&folder.join("global_step6").join(name));
        let before = files(&folder);

        let message = project.error(&format!("{TRAIN} --out {run}"), 2);
        assert_names(&message, &["no whole checkpoint", &format!("{} is damaged", name.display())]);
        fs::remove_file(folder.join(".lock")).unwrap();
        assert!(files(&folder) == before, "{run}");
    }
    fs::remove_dir_all(project.path("run/global_step6")).unwrap();
    assert_names(&project.error(&format!("{TRAIN} --out run"), 2), &["latest", "global_step6"]);
}

#[test]
fn a_damaged_latest_gives_way_to_the_highest_checkpoint() {
    let project = project_at_step_8();
    for (how, harm) in HARMS {
        copy(&project.path("run"), &project.path(how));
        harm(&project.path(how).join("latest"));
        let longer = "--set train_iters=9 --set override_lr_scheduler=true";
        let printed = project.run(&format!("{TRAIN} --out {how} {longer}"));
        let words = [format!("warning: {how}/latest"), format!("from {how}/global_step8")];
        assert_names(&printed.stderr, &[&words[0], &words[1]]);
        assert_eq!(project.latest(how).unwrap(), "global_step9");
    }
}

#[test]
fn a_model_is_read_from_the_newest_checkpoint_whose_weights_are_whole() {
    let project = project_at_step_8();
    let eval = |model: &str| format!("eval {model} --data v1.jsonl --device cpu");
    let [sixth, eighth] =
        [6, 8].map(|step| project.run(&eval(&format!("run --step {step}"))).stdout);
    assert_ne!(sixth, eighth);
    fs::remove_file(project.path("run/global_step8/optimizer.safetensors")).unwrap();
    assert_eq!(project.run(&eval("run")).stdout, eighth);

    HARMS[1].1(&project.path("run/global_step8/model.safetensors"));
    let printed = project.run(&eval("run"));
    assert_eq!(printed.stdout, sixth);
    assert_names(&printed.stderr, &["model.safetensors is damaged", "using run/global_step6"]);
    // One that was asked for by name has no stand-in.
    for model in ["run --step 8", "run/global_step8"] {
        assert_names(&project.error(&eval(model), 2), &["model.safetensors", "checksum"]);
    }
}
