//! The tutorial's own commands, with a model that is a tenth of the size.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::{Printed, Project, assert_names, finish};

#[test]
#[ignore = "needs llama.cpp, and downloads from huggingface.co"]
fn the_tutorial_goes_from_a_spreadsheet_to_llama_cpp() {
    let (project, root) = (Project::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
    for name in ["tickets.csv", "held-out.csv"] {
        project.write(name, fs::read(root.join("examples").join(name)).unwrap());
    }
    let tutorial = fs::read_to_string(root.join("docs/finetune.md")).unwrap();
    let tutorial = tutorial.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-14m");
    let own_folder = Path::new(env!("CARGO_BIN_EXE_neox8")).parent().unwrap().to_owned();
    let path = env::var_os("PATH").unwrap();
    let path = env::join_paths([own_folder].into_iter().chain(env::split_paths(&path))).unwrap();
    let run = |line: &str| {
        let mut shell = Command::new("bash");
        shell.args(["-c", line]).current_dir(project.path("")).env("PATH", &path);
        finish(shell.env("NEOX8_CACHE", project.path("cache")), 0)
    };
    let blocks = tutorial.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let printed: Vec<(&str, Printed)> =
        blocks.flat_map(str::lines).map(|line| (line, run(line))).collect();

    let of = |start: &str| &printed.iter().find(|(line, _)| line.starts_with(start)).unwrap().1;
    assert_names(&of("neox8 samples").stdout, &["Ref", "⟦"]);
    assert_names(&of("neox8 eval").stdout, &["of 60"]);
    let wrong = fs::read_to_string(project.path("wrong.jsonl")).unwrap();
    assert!(wrong.lines().count() <= 6, "{wrong}");
    assert_eq!(of("neox8 generate").stdout.trim(), "shipping");
    assert_names(&of("llama-completion").stdout, &["Thanks.shipping [end of text]"]);
    assert!(project.path("hf/adapter/adapter_config.json").is_file());
}
