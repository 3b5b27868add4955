//! A model in the hub's cache, with no hub to ask.

use std::fs;
use std::net::TcpListener;
use std::thread;

use crate::{Project, assert_names, finish};

const COMMIT: &str = "1111111111111111111111111111111111111111";
const REPO: &str = "hub/models--owner--model";

#[test]
fn a_downloaded_snapshot_loads_offline_and_without_a_network() {
    let (project, snapshot) = (Project::new(), format!("{REPO}/snapshots/{COMMIT}"));
    fs::create_dir_all(project.path(&format!("{REPO}/refs"))).unwrap();
    project.write(&format!("{REPO}/refs/main"), COMMIT);
    project.write_random_model(&snapshot);
    // It hangs up on everyone.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || listener.incoming().for_each(drop));

    let generate = "--prompt a --max-tokens 4 --device cpu";
    let expected = project.run(&format!("generate {snapshot} {generate}")).stdout;
    let run = |offline, code| {
        let mut command = project.command(&format!("generate owner/model {generate}"));
        command.env_clear().env("HF_HOME", project.path("")).env("HF_ENDPOINT", &endpoint);
        finish(command.env("TRANSFORMERS_OFFLINE", offline), code)
    };
    assert_eq!(run("1", 0).stdout, expected);
    let unreachable = run("0", 0);
    assert_eq!(unreachable.stdout, expected);
    assert_names(&unreachable.stderr, &["using the cached files of owner/model@main"]);
    assert!(!project.path(&format!("{REPO}/.no_exist")).exists());

    fs::remove_file(project.path(&format!("{snapshot}/model.safetensors"))).unwrap();
    assert_names(&run("1", 2).stderr, &["model.safetensors", "TRANSFORMERS_OFFLINE"]);
}
