//! `load`, `finetune` and `--from`.

use neox_config::{Base, Resume, Sources, Start, StepChoice};

use crate::{flags, idle_keys, resolve, run_with};

fn base(name: &str, step: Option<u64>) -> Option<Base> {
    Some(Base { name: name.to_owned(), revision: None, step: step.map(StepChoice::Number) })
}

fn resume(folder: &str, step: Option<u64>, optimizer: bool) -> Option<Resume> {
    Some(Resume { folder: folder.into(), step: step.map(StepChoice::Number), optimizer })
}

#[test]
fn load_is_the_run_to_resume_or_with_finetune_the_base() {
    for (set, base, resume) in [
        ("save=out", None, None),
        ("load=in iteration=7 no_load_optim=true", None, resume("in", Some(7), false)),
        (
            "load=in iteration=7 finetune=true save=out",
            base("in", Some(7)),
            resume("out", None, true),
        ),
        ("finetune=true save=out", None, None),
    ] {
        assert_eq!(run_with(set).start, Start { base, resume }, "{set}");
    }
    assert_eq!(idle_keys("iteration=7 no_load_optim=true"), "iteration, no_load_optim");
}

#[test]
fn from_replaces_the_base_of_the_files() {
    let sources = Sources { from: base("model", None), ..flags("") };
    let run = resolve("finetune: true\nload: in\nsave: out", &sources).unwrap();
    assert_eq!(run.start, Start { base: sources.from, resume: resume("out", None, true) });
}

#[test]
fn out_keeps_the_base_of_the_files_unless_it_is_a_placeholder() {
    let sources = Sources { out: Some("out".into()), ..flags("") };
    let run = |lines| resolve(&format!("finetune: true\n{lines}"), &sources).unwrap();
    let expected = Start { base: base("mistyped", None), resume: resume("out", None, true) };
    assert_eq!(run("load: mistyped").start, expected);
    // Tests run in the crate's folder.
    assert_eq!(run("load: src\nsave: src").start.base, base("src", None));
    for lines in ["load: gone\nsave: gone", "load: /path/to/gone"] {
        let run = run(lines);
        assert_eq!(run.start.base, base("out", None));
        assert!(run.notes[0].starts_with("--out replaces `load` in tiny.yml"), "{:?}", run.notes);
    }
}
