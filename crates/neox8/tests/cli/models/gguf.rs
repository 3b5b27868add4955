//! From a model to a GGUF file. neox-hf's tests look inside it.

use std::fs;

use crate::{Project, assert_names};

#[test]
fn a_name_that_ends_in_gguf_gives_one_file_and_other_flags_must_suit_it() {
    let project = Project::new();
    project.write_random_model("model");
    let said = project.run("export model --to new/m.GGUF").stdout;
    assert_names(&said, &["new/m.GGUF", "gptneox in F16"]);
    assert!(project.read("new/m.GGUF").starts_with(b"GGUF"));
    let quantised = project.run("export model --to new/q.gguf --precision Q4_0");
    assert_names(&quantised.stdout, &["in Q4_0"]);
    assert_names(&quantised.stderr, &["stay in F16"]);

    for (arguments, words) in [
        ("--to new/m.GGUF", ["new/m.GGUF", "exists already"]),
        ("--to new/hf --precision q8_0", ["q8_0", ".gguf"]),
        ("--to new/a.gguf --adapter", ["--adapter", "GGUF"]),
        ("--to new/a.gguf --max-shard-size 1GB", ["--max-shard-size", "one file"]),
    ] {
        assert_names(&project.error(&format!("export model {arguments}"), 2), &words);
    }
    assert_eq!(fs::read_dir(project.path("new")).unwrap().count(), 2);
}

#[cfg(unix)]
#[test]
fn an_interrupted_export_leaves_nothing_and_the_next_clears_up_after_a_killed_one() {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    let project = Project::new();
    project.write_model("large", (&neox_data::Tokenizer::bytes(), 1 << 16), |_, _| 0.0);
    fs::create_dir(project.path("out")).unwrap();
    let entries = || fs::read_dir(project.path("out")).unwrap().map(|entry| entry.unwrap().path());
    for (signal, drafts) in [(2, 0), (9, 1)] {
        let mut export = project.command("export large --to out/m.gguf").spawn().unwrap();
        while !entries().any(|draft| draft.join("files/model.gguf").exists()) {
            assert!(export.try_wait().unwrap().is_none(), "it ended before it could be stopped");
        }
        let kill = format!("kill -{signal} {}", export.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert_eq!((export.wait().unwrap().signal(), entries().count()), (Some(signal), drafts));
    }
    project.run("export large --to out/m.gguf");
    assert_eq!(entries().collect::<Vec<_>>(), [project.path("out/m.gguf")]);
}
