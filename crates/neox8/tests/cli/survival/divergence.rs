use serde_json::Value;

use crate::{Project, assert_names};

/// A character that is in one document alone.
pub const RARE: u8 = b'~';
pub const FINE_TUNE: &str = "train tiny.yml --from hf --tokenizer bytes --set no_weight_tying=true \
    --data rare.jsonl --set split=1,0,0 --set quantization.divergence.max_skips=1";

/// A project with a model in `hf`, in which element `index` of one tensor is infinite.
pub fn poisoned(tensor: &str, index: usize) -> Project {
    let project = Project::new();
    let untrained = "--set no_weight_tying=true --set train_iters=1 --set eval_iters=0";
    project.run(&format!("train tiny.yml --out base {untrained}"));
    project.run("export base --to hf");
    let mut file = project.read("hf/model.safetensors");
    let data = 8 + u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&file[8..data]).unwrap();
    let entry = &header[format!("gpt_neox.{tensor}")];
    assert_eq!(entry["dtype"], "F16");
    let start = data + entry["data_offsets"][0].as_u64().unwrap() as usize;
    file[start + 2 * index..][..2].copy_from_slice(&0x7c00u16.to_le_bytes());
    project.write("hf/model.safetensors", file);

    let document = |n| {
        let end = if n == 13 { RARE } else { b'.' } as char;
        format!("{{\"text\": \"{n} and {n} make {}{end}\"}}\n", 2 * n)
    };
    project.write("rare.jsonl", (0..80).map(document).collect::<String>());
    project
}

/// The whole number after `words`.
fn number_after(message: &str, words: &str) -> u64 {
    let rest = message.split_once(words).unwrap_or_else(|| panic!("{words:?} in {message}")).1;
    rest.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap()
}

#[test]
fn the_first_layer_that_is_not_finite_is_named() {
    let project = poisoned("layers.1.mlp.dense_h_to_4h.weight", 0);
    let cause = "the weight `layers.1.mlp.dense_h_to_4h.weight`, and so the output of \
                 `layers.1.mlp`, in micro batch 1 of 2 (samples 0 to 1)";
    assert_names(&project.error(FINE_TUNE, 1), &["diverged at step 1 (1 skipped", cause]);
}

#[test]
fn an_overflow_in_the_backward_pass_is_named_where_it_begins() {
    let settings = "--set fp16.loss_scale=1e12 --set quantization.divergence.max_skips=3";
    let message = Project::new().error(&format!("train tiny.yml {settings}"), 1);
    assert_names(&message, &["step 3 (3 skipped", "are the gradient of `final_layer_norm."]);
}

#[test]
fn a_bad_batch_is_named_and_a_rollback_passes_over_it() {
    let project = poisoned("embed_in.weight", 64 * usize::from(RARE));
    let message = project.error(FINE_TUNE, 1);
    assert_names(&message, &["the output of `embed_in`"]);
    let (bad, first) = (number_after(&message, "at step "), number_after(&message, "(samples "));
    let holds_it = |index| {
        let samples = FINE_TUNE.replace("train ", "samples ");
        let printed = project.run(&format!("{samples} --index {index}"));
        serde_json::from_str::<Vec<u32>>(&printed.stdout).unwrap()[..16].contains(&RARE.into())
    };
    assert!(holds_it(first) || holds_it(first + 1), "{message}");
    assert!((6..20).contains(&bad), "the test needs steps on both sides of step {bad}");

    let train = format!(
        "{FINE_TUNE} --set quantization.divergence.rollbacks=1 \
         --set quantization.divergence.steps_before=1 --set extra_save_iters=[2,{}]",
        bad - 1
    );
    let printed = project.run(&format!("{train} --out run"));
    let plan = format!("back to run/global_step2, to pass over steps {} to {bad}", bad - 1);
    assert_names(&printed.stderr, &["warning: training diverged", &plan]);
    let steps = (1..=20).filter(|step| !(bad - 1..=bad).contains(step)).map(|step| step as f64);
    assert_eq!(project.column("run", "step"), steps.collect::<Vec<_>>());
    assert!(project.metrics("run").iter().all(|row| row["skipped"] == false));

    // This run stops between its rollback and the bad steps, and knows of them when it resumes.
    let (again, before) = (format!("{train} --out again"), bad - 1);
    project.run(&format!("{again} --set exit_interval={before}"));
    assert_names(&project.run(&format!("{again} --set exit_interval=3")).stderr, &["at step 3 of"]);
    assert!(!project.run(&again).stderr.contains("diverged"));
    assert!(project.tensors("again") == project.tensors("run"));

    // The checkpoint after a rollback remembers it, so the run has none left.
    let manifest: Value =
        serde_json::from_slice(&project.read("run/global_step20/manifest.json")).unwrap();
    assert_eq!(manifest["passed_over"], serde_json::json!([{"start": bad - 1, "end": bad}]));
    let longer = format!("{train} --out run --set train_iters=100");
    let printed = crate::finish(&mut project.command(&longer), 1);
    assert_names(&printed.stderr, &["resumed from run/global_step20", "error: training diverged"]);
    assert!(!printed.stderr.contains("going back"), "{}", printed.stderr);
}

#[test]
fn after_a_rollback_int8_weights_go_on_as_they_had() {
    let project = poisoned("embed_in.weight", 64 * usize::from(RARE));
    let train = format!("{FINE_TUNE} --set quantization.weights=int8 --set extra_save_iters=[2]");
    project.error(&format!("{train} --out stopped"), 1);
    let rollback =
        "--set quantization.divergence.rollbacks=1 --set quantization.divergence.steps_before=1";
    let printed = project.run(&format!("{train} {rollback} --out run"));
    assert_names(&printed.stderr, &["back to run/global_step2"]);
    assert_eq!(project.metrics("run")[..4], project.metrics("stopped")[..4]);
}

#[test]
fn rollbacks_run_out() {
    let project = Project::new();
    let settings = "--set optimizer.params.lr=1e6 --set quantization.divergence.max_skips=2 \
                    --set quantization.divergence.rollbacks=2 --set keep_last_n_checkpoints=1 \
                    --set checkpoint_factor=1 --set warmup=0";
    let printed =
        crate::finish(&mut project.command(&format!("train tiny.yml --out run {settings}")), 1);
    assert_names(&printed.stderr, &["rollback 2 of 2", "error: training diverged at step 9"]);
    assert!(project.path("run/global_step6").is_dir(), "the one before the last update is kept");
    assert_names(
        &project.error(&format!("train tiny.yml {settings} --set save=null"), 2),
        &["rollbacks", "--out"],
    );
}
