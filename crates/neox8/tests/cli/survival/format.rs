//! Every later release must pass this with the fixture as it is. A new version gets a new fixture.

use serde_json::Value;

use crate::{Project, assert_names};

#[test]
fn a_checkpoint_of_version_1_resumes_as_its_run_went_on() {
    let project = Project::with_stored_run();
    let printed = project.run("train v1.yml --out run");
    assert_names(&printed.stderr, &["resumed from run/global_step6"]);
    assert!(!printed.stderr.contains("changed"), "{}", printed.stderr);

    // Another processor or a later kernel may round otherwise.
    let (expected, actual) = (project.metrics("unbroken"), project.metrics("run"));
    assert_eq!((expected.len(), actual.len()), (11, 11));
    for (expected, actual) in expected.iter().zip(&actual) {
        for key in ["step", "loss", "valid_loss", "test_loss", "lr", "loss_scale"] {
            let [expected, actual] = [expected, actual].map(|row| row.get(key).map(Value::as_f64));
            let is_close = match (expected, actual) {
                (Some(Some(expected)), Some(Some(actual))) => {
                    (actual / expected - 1.0).abs() < 2e-4
                }
                _ => expected.is_none() && actual.is_none(),
            };
            assert!(is_close, "{key} is {actual:?}, and was {expected:?}");
        }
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
