//! `neox8 devices`, and `--device` for what is not here.

use serde_json::{Value, json};

use crate::{Project, assert_names};

#[test]
fn devices_lists_the_cpu_and_accounts_for_every_backend() {
    let project = Project::new();
    let survey: Value = serde_json::from_str(&project.run("devices --json").stdout).unwrap();
    let [devices, unavailable] =
        ["devices", "unavailable"].map(|key| survey[key].as_array().unwrap());
    let cpu = devices.last().unwrap();
    assert_eq!(
        [&cpu["device"], &cpu["precisions"]],
        [&json!("cpu"), &json!(["FP32", "FP16", "BF16"])]
    );
    assert!(cpu["memory_bytes"].as_u64() > Some(0));
    let names = || devices.iter().chain(unavailable).map(|it| it["device"].as_str().unwrap());
    for backend in ["cuda", "rocm", "metal", "vulkan", survey["auto"].as_str().unwrap()] {
        assert!(names().any(|name| name.starts_with(backend)), "{backend} is not in {survey}");
    }
    assert_names(
        &project.run("devices").stdout,
        &["cpu: ", "FP32, FP16, BF16", "--device auto is"],
    );
}

#[test]
fn a_device_that_is_not_here_is_refused_before_the_data_or_the_model_is_read() {
    let project = Project::new();
    let absent =
        ["cuda:99", "rocm:99"].into_iter().chain(cfg!(target_os = "linux").then_some("metal"));
    for device in absent {
        for line in ["train tiny.yml --data absent", "eval absent --data absent", "generate absent"]
        {
            let message = project.error(&format!("{line} --device {device}"), 2);
            assert_names(&message, &[&format!("--device {device}: ")]);
        }
    }
}
