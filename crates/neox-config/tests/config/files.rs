//! Finding, parsing and merging files.

use std::fs;

use neox_config::{Config, Error, Sources};
use serde_json::{Value, json};

use crate::{TINY, assert_error, flags, resolve};

fn parse(text: &str) -> Result<Value, Error> {
    Ok(Config::load_text("a.yml", text, &Sources::default())?.to_json())
}

/// Writes `files` to a fresh folder, and loads `names` from it.
fn merge(files: &[(&str, &[u8])], names: &[&str]) -> Result<Config, Error> {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    Config::load(&Sources {
        files: names.iter().map(Into::into).collect(),
        conf_dir: Some(folder.path().to_owned()),
        ..flags("")
    })
}

fn overlay(text: &str) -> Result<Config, Error> {
    merge(&[("a.yml", TINY.as_bytes()), ("b.yml", text.as_bytes())], &["a.yml", "b.yml"])
}

#[test]
fn every_style_gives_the_same_keys() {
    let expected = json!({"min_lr": 1e-8, "fp16": {"enabled": true}, "num_layers": 2});
    for text in [
        "min_lr: 1e-8\nfp16:\n  enabled: true\nnum_layers: 2",
        "# flow\n{\n   \"min_lr\": 1.0e-8, # note\n \"fp16\": {\n\"enabled\": True,},\n  \"num_layers\": 2,\n}\n",
        "{\n\t\"min_lr\":1E-08,\n\t\"fp16\":{\"enabled\":true},\n\t\"num_layers\":2\n}",
        "\u{feff}min-lr: 0.00000001\r\nfp16:\r\n  enabled: yes\r\nnum-layers: 2\r\n",
    ] {
        assert_eq!(parse(text).unwrap(), expected, "{text}");
    }
}

#[test]
fn scalars_are_read_as_pyyaml_reads_them() {
    let text = r#"{"a": [1., .5, 0.97e-4, 010, 1_000, 0, none, "1", 1.0e_8], "b": {"c"}}"#;
    let expected =
        json!({"a": [1.0, 0.5, 0.97e-4, 8, 1000, 0, "none", "1", "1.0e_8"], "b": {"c": null}});
    assert_eq!(parse(text).unwrap(), expected);
}

#[test]
fn tabs_indent_unless_their_width_matters() {
    let braced = "{\n  \"a\": {\n\t\t\"b\":\t[1,\n\t\t\t2], # note\n\t},\n}\n";
    assert_eq!(parse(braced).unwrap(), json!({"a": {"b": [1, 2]}}));
    let tabbed = "a:\n  # note\n \n\tb:\n\t\t- c: 1\n\t\t  d: 2\n\te:\t3\n";
    assert_eq!(parse(tabbed).unwrap(), json!({"a": {"b": [{"c": 1, "d": 2}], "e": 3}}));
    assert_error(parse("a:\n\tb: 1\nc: [1}\n"), &["a.yml", "line 3"]);
    // `c` lies inside `b`, beside it or outside it.
    assert_error(parse("a:\n    b:\n\tc: 1\n"), &["a.yml", "line 3", "tab"]);
}

#[test]
fn utf16_is_read_by_its_mark() {
    let text = format!("\u{feff}{TINY}save: données\n").replace('\n', "\r\n");
    let read = |bytes: &[u8]| merge(&[("a.yml", bytes)], &["a"]).map(|config| config.to_json());
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<_> = text.encode_utf16().flat_map(to_bytes).collect();
        assert_eq!(read(&bytes).unwrap(), read(text.as_bytes()).unwrap());
        assert_error(read(&bytes[..bytes.len() - 1]), &["a.yml", "line 9 is not UTF-16"]);
        assert_error(read(&bytes[2..]), &["a.yml", "line 1 is not UTF-8"]);
    }
}

#[test]
fn a_file_of_comments_has_no_keys() {
    assert_eq!(parse("# nothing yet\n").unwrap(), json!({}));
}

#[test]
fn malformed_text_is_reported_with_file_and_line() {
    assert_error(parse("seed: 1\nsplit: [1, 2}\n"), &["a.yml", "line 2"]);
    assert_error(parse("seed: 1\nseed: 2\n"), &["a.yml", "seed", "line 2"]);
    assert_error(parse("- seed\n"), &["a.yml", "expected a map"]);
    assert_error(parse("seed: 1\n---\nseed: 2\n"), &["a.yml", "document"]);
    assert_error(parse(&"[".repeat(10_000)), &["a.yml"]);
}

#[test]
fn a_no_break_space_is_named() {
    let pasted = "# a\u{a0}note\nseed:\u{a0}1\nwarmup: 0\n";
    assert_error(parse(pasted), &["a.yml", "line 2 has a no-break space"]);
    assert_error(resolve("fp16:\n\u{a0}\u{a0}enabled: true", &flags("")), &["no-break space"]);
}

#[test]
fn unreadable_files_are_named() {
    assert_error(merge(&[], &["absent"]), &["cannot read", "absent.yml"]);
    assert_error(merge(&[("a.yml", b"seed: 1\n\xff")], &["a"]), &["a.yml", "line 2 is not UTF-8"]);
    assert_error(
        merge(&[("a.yml", &vec![b' '; 5 << 20])], &["a"]),
        &["a.yml", "larger than 4 MiB"],
    );
}

#[test]
fn a_name_gains_yml_unless_it_alone_exists() {
    let files: [(&str, &[u8]); 5] = [
        ("1.3B.yml", b"seed: 1"),
        ("b.yaml", b"seed: 2"),
        ("bare", b"seed: 3"),
        ("both", b"seed: 0"),
        ("both.yml", b"seed: 4"),
    ];
    for (name, seed) in [("1.3B", 1), ("b.yaml", 2), ("bare", 3), ("both", 4)] {
        assert_eq!(merge(&files, &[name]).unwrap().to_json()["seed"], seed);
    }
}

#[test]
fn each_key_remembers_its_file() {
    let config = overlay("fp16: {hysteresis: 3}").unwrap();
    assert!(config.origin("num_layers").ends_with("a.yml"));
    assert!(config.origin("fp16.hysteresis").ends_with("b.yml"));
}

#[test]
fn a_key_in_two_files_is_an_error_that_names_both() {
    assert_error(overlay("optimizer: {params: {eps: 1}}"), &["`optimizer`", "a.yml", "b.yml"]);
}

#[test]
fn a_later_dashed_key_overrides_and_says_so() {
    let run = overlay("num-layers: 3\nhidden-size: 64").unwrap().run().unwrap();
    assert_eq!(run.model.layers, 3);
    assert_eq!(run.notes.len(), 1);
    assert!(run.notes[0].contains("b.yml overrides `num_layers`"));
}

#[test]
fn both_spellings_in_one_file_are_an_error() {
    assert_error(resolve("num-layers: 3", &flags("")), &["`num_layers` in tiny.yml", "repeats"]);
}
