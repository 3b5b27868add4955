//! `--set`, `--data`, `--tokenizer` and `--out`.

use std::fs;
use std::path::PathBuf;

use neox_config::{Config, Precision, Sources, Tokenizer};

use crate::{assert_error, flags, load, resolve, run_with};

#[test]
fn a_dotted_key_keeps_the_rest_of_its_block() {
    let config = load("", &flags("optimizer.params.eps=1e-6 num-layers=5")).unwrap();
    let run = config.run().unwrap();
    assert_eq!((run.schedule.lr, run.model.layers), (0.01, 5));
    assert_eq!(crate::rules::described(run.optimizer.rule), "AdamW 0.9 0.999 1e-6 0.1");
    assert_eq!(config.origin("optimizer.params.eps"), "--set optimizer.params.eps");
    assert_eq!(config.origin("optimizer.params.lr"), "`optimizer.params.lr` in tiny.yml");
    assert_eq!(config.origin("seed"), "`seed` (not set in tiny.yml)");
}

#[test]
fn the_last_assignment_wins_and_a_block_replaces_a_block() {
    let mut sources = flags("seed=1 seed=2");
    sources.set.push("fp16={enabled: true}".into());
    let run = resolve("fp16: {loss_scale: 8}", &sources).unwrap();
    assert_eq!(run.seed, 2);
    assert!(matches!(run.precision, Precision::Fp16(scale) if scale.dynamic));
}

#[test]
fn null_unsets_even_a_refused_or_unknown_key() {
    let lines = "seed: 7\ngas: 4\nmine: 1\nfp16: {enabled: true}";
    let sources = flags("seed=null gas=null mine=null fp16.enabled=null save=null");
    assert_eq!(resolve(lines, &sources).unwrap(), run_with(""));
}

#[test]
fn malformed_assignments_are_named() {
    for bad in ["seed", "seed=", "=1", "fp16..enabled=true"] {
        assert_error(load("", &flags(bad)), &["--set", bad, "KEY=VALUE"]);
    }
    assert_error(load("", &flags("split=[1,")), &["--set split=[1,"]);
    assert_error(load("", &flags("sed=null")), &["--set sed", "`seed`"]);
    assert_error(load("fp16: true", &flags("fp16.enabled=true")), &["`fp16` is not a block"]);
}

#[test]
fn a_value_is_not_cut_at_a_hash() {
    let save = |text: &str| {
        resolve("", &Sources { set: vec![format!("save={text}")], ..flags("") })
            .map(|run| run.checkpoints.save.unwrap())
    };
    assert_error(save("run #2"), &["--set save=run #2", "quotes"]);
    assert_error(save("#2"), &["--set save=#2", "quotes"]);
    assert_eq!(save("'run #2'").unwrap(), PathBuf::from("run #2"));
    assert_eq!(save("run#2").unwrap(), PathBuf::from("run#2"));
}

const PATHS: &str = "
train-data-paths: [a, b]
valid-data-paths: [a]
test-data-paths: [a]
train_data_weights: [1., 2.]
tokenizer_type: SPMTokenizer
vocab_file: old.model
merge_file: old.txt
save: old
log_dir: logs
";

#[test]
fn flags_replace_the_paths_of_the_files() {
    let sources =
        Sources { tokenizer: Some("owner/model".into()), out: Some("runs/a".into()), ..flags("") };
    let config = load(PATHS, &sources).unwrap();
    let run = config.run().unwrap();
    assert!(
        matches!(run.data.sets, neox_config::DataSets::Split { paths, .. } if paths == [PathBuf::from("corpus.txt")])
    );
    assert_eq!(run.data.tokenizer, Tokenizer::Hub("owner/model".into()));
    for folder in [run.checkpoints.save, run.start.resume.map(|resume| resume.folder), run.log_dir]
    {
        assert_eq!(folder, Some("runs/a".into()));
    }
    assert_eq!(run.notes, [""; 0]);
    let origins = ["data_path", "vocab_file", "tensorboard_dir"].map(|key| config.origin(key));
    assert_eq!(origins, ["--data", "--tokenizer", "--out"]);
}

#[test]
fn set_applies_after_the_flags() {
    let sources = Sources { out: Some("new".into()), ..flags("load=old") };
    let run = resolve("", &sources).unwrap();
    assert_eq!(run.checkpoints.save, Some("new".into()));
    assert_eq!(run.start.resume.unwrap().folder, PathBuf::from("old"));
}

#[test]
fn the_json_of_a_config_resolves_to_the_same_run() {
    for tokenizer in ["bytes", "owner/model", "données 1/tokenizer.json"] {
        let sources = Sources {
            tokenizer: Some(tokenizer.into()),
            ..flags("min_lr=1e-9 fp16.enabled=true split=8,1,1")
        };
        let config = load(PATHS, &sources).unwrap();
        let again = Config::load_text("stored", &config.to_json().to_string(), &Sources::default());
        assert_eq!(again.unwrap().run().unwrap(), config.run().unwrap());
    }
}

#[test]
fn a_tokenizer_argument_is_bytes_a_path_or_a_hub_name() {
    assert_eq!(Tokenizer::from_arg("bytes"), Tokenizer::Bytes);
    for name in ["gpt2", "EleutherAI/pythia-1.4b"] {
        assert_eq!(Tokenizer::from_arg(name), Tokenizer::Hub(name.into()));
    }
    for absent in ["absent.json", "./absent", "/absent", "a/b/c", r"C:\absent"] {
        assert_eq!(Tokenizer::from_arg(absent), Tokenizer::Json(absent.into()));
    }
    // Tests run in the crate's folder, and this name alone would pass for a hub name.
    assert_eq!(Tokenizer::from_arg("src/lib.rs"), Tokenizer::Json("src/lib.rs".into()));

    let folder = tempfile::tempdir().unwrap();
    let [pieces, file] = ["tokenizer.model", "tokenizer.json"].map(|it| folder.path().join(it));
    fs::write(&pieces, "").unwrap();
    for (arg, expected) in [
        (folder.path().to_str().unwrap(), Tokenizer::SentencePieceFolder(folder.path().into())),
        (pieces.to_str().unwrap(), Tokenizer::SentencePiece(pieces.clone())),
        ("gone/tokenizer.model", Tokenizer::SentencePiece("gone/tokenizer.model".into())),
        ("cl100k_base", Tokenizer::Tiktoken("cl100k_base".into())),
    ] {
        assert_eq!(Tokenizer::from_arg(arg), expected);
    }
    fs::write(&file, "{}").unwrap();
    assert_eq!(Tokenizer::from_arg(folder.path().to_str().unwrap()), Tokenizer::Json(file));
}

#[test]
fn upstreams_tokenizer_flags_need_their_files() {
    let (vocab, merges) = (PathBuf::from("v"), PathBuf::from("m"));
    let from = |kind, files: usize| {
        Tokenizer::from_upstream(
            kind,
            (files > 0).then(|| vocab.clone()),
            (files > 1).then(|| merges.clone()),
        )
    };
    let gpt2 = Tokenizer::Gpt2 { vocab: vocab.clone(), merges: merges.clone() };
    assert_eq!(from("GPT2BPETokenizer", 2).unwrap(), gpt2);
    assert_eq!(from("HFTokenizer", 1).unwrap(), Tokenizer::Json(vocab.clone()));
    assert_eq!(from("HFGPT2Tokenizer", 0).unwrap(), Tokenizer::Hub("gpt2".into()));
    assert_eq!(from("CharLevelTokenizer", 0).unwrap(), Tokenizer::Bytes);
    assert_error(from("GPT2BPETokenizer", 1), &["--merge-file"]);
    assert_error(from("HFTokenizer", 0), &["--vocab-file"]);
    assert_eq!(from("SPMTokenizer", 1).unwrap(), Tokenizer::SentencePiece(vocab.clone()));
    assert_eq!(from("TiktokenTokenizer", 1).unwrap(), Tokenizer::Tiktoken("v".into()));
    assert_error(from("SPMTokenizer", 0), &["--vocab-file"]);
    assert_error(from("BertTokenizer", 1), &["--tokenizer-type", "BertTokenizer", "HFTokenizer"]);
}
