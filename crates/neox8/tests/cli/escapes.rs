//! Control characters in names and files are shown, and never obeyed.

use crate::{Printed, Project, assert_names, finish};

const NAME: &str = "a\u{1b}]0;title\u{7}\u{9b}2J\u{202e}b";
const SHOWN: &str = r"a\u001b]0;title\u0007\u009b2J\u202eb";

fn printed(project: &Project, line: &str, code: i32) -> String {
    let Printed { stdout, stderr } = finish(&mut project.command(line), code);
    let text = stdout + &stderr;
    assert!(!text.contains(|c: char| c.is_control() && c != '\n' || c == '\u{202e}'), "{text:?}");
    text
}

#[test]
#[cfg(unix)]
fn a_file_name_is_spelt_out_in_errors_notes_and_results() {
    let project = Project::new();
    for folder in ["sound", "broken"] {
        std::fs::create_dir(project.path(folder)).unwrap();
        project.write(&format!("{folder}/corpus.jsonl"), project.read("corpus.jsonl"));
    }
    project.write(&format!("sound/{NAME}.png"), "");
    project.write(&format!("broken/{NAME}.jsonl"), "{\"text\": ");
    let preprocess = "preprocess --input corpus.jsonl --tokenizer bytes --output-prefix";
    for (line, code) in [
        (format!("train {NAME}.yml"), 2),
        ("train tiny.yml --data broken".to_owned(), 2),
        ("samples tiny.yml --data sound --index 0".to_owned(), 0),
        (format!("{preprocess} {NAME}"), 0),
    ] {
        assert_names(&printed(&project, &line, code), &[SHOWN]);
    }
}

#[test]
fn a_files_text_and_an_unknown_argument_are_spelt_out() {
    let project = Project::new();
    project.write("odd.yml", r#""a\e[2J\rb": 1"#);
    assert_names(&printed(&project, "train tiny.yml odd.yml", 2), &[r"a\u001b[2J\u000db"]);
    assert_names(&printed(&project, "train tiny.yml --a\u{9b}b", 2), &[r"--a\u009bb"]);
}
