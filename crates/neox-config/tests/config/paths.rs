//! Paths with `~`, spaces, accents and backslashes.

use std::env;
use std::path::PathBuf;

use neox_config::{Base, Config, DataSets, Sources, Tokenizer};

use crate::{assert_error, flags, resolve, run_with};

fn home(rest: &str) -> PathBuf {
    env::home_dir().unwrap().join(rest)
}

#[test]
fn a_tilde_is_the_home_folder_in_files_in_flags_and_after_set() {
    let lines = "
train_data_paths: [~/mes données/a, b]
tokenizer_type: HFTokenizer
vocab_file: ~/t.json
log_dir: '~'
";
    let sources =
        Sources { set: vec!["save=~/run 1".into(), "load=~/run 1".into()], ..Sources::default() };
    let run = resolve(lines, &sources).unwrap();
    let DataSets::Lists { lists: [train, ..], .. } = run.data.sets else { panic!("no blend") };
    assert_eq!([&train[0].path, &train[1].path], [&home("mes données/a"), &"b".into()]);
    assert_eq!(run.data.tokenizer, Tokenizer::Json(home("t.json")));
    assert_eq!((run.checkpoints.save, run.log_dir), (Some(home("run 1")), Some(home(""))));
    assert_eq!(run.start.resume.unwrap().folder, home("run 1"));

    let sources = Sources {
        data: vec!["~/a.txt".into()],
        tokenizer: Some("~/t.json".into()),
        out: Some("~/run".into()),
        from: Some(Base { name: "~/base".into(), revision: None, step: None }),
        ..Sources::default()
    };
    let run = resolve("", &sources).unwrap();
    assert!(matches!(run.data.sets, DataSets::Split { paths, .. } if paths == [home("a.txt")]));
    assert_eq!(run.data.tokenizer, Tokenizer::Json(home("t.json")));
    assert_eq!(run.checkpoints.save, Some(home("run")));
    assert_eq!(PathBuf::from(run.start.base.unwrap().name), home("base"));
}

#[test]
fn a_config_is_looked_for_in_the_home_folder() {
    let expected = home("no such folder/a.yml");
    for (folder, file) in [(None, "~/no such folder/a"), (Some("~/no such folder"), "a")] {
        let (files, conf_dir) = (vec![file.into()], folder.map(Into::into));
        let config = Config::load(&Sources { files, conf_dir, ..Sources::default() });
        assert_error(config, &[expected.to_str().unwrap()]);
    }
}

#[test]
fn another_users_home_is_refused_and_other_tildes_are_kept() {
    assert_error(resolve("save: ~bob/run", &flags("")), &["`save` in tiny.yml", "`~bob`"]);
    for kept in ["~old", "a/~/b", "./~"] {
        assert_eq!(run_with(&format!("save={kept}")).checkpoints.save, Some(kept.into()));
    }
}

#[test]
fn backslashes_that_became_escapes_are_refused() {
    let save = |text: &str| resolve(&format!("save: {text}"), &flags(""));
    assert_error(save(r#""C:\new\run""#), &["`save` in tiny.yml", "single quotes"]);
    assert_eq!(save(r"'C:\new\run'").unwrap().checkpoints.save, Some(r"C:\new\run".into()));
}
