//! The configs that neox8 and GPT-NeoX ship.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use neox_config::{Config, Error, Positions, Precision, Run, Sources, StateFormat, Tokenizer};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::flags;

/// Made by tests/fixtures/make_fixtures.py.
const DIGESTS: &str = include_str!("../fixtures/pyyaml_digests.txt");

fn ours() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("configs")
}

fn upstream() -> PathBuf {
    let data = std::env::var_os("NEOX8_SHARED_DATA").expect("NEOX8_SHARED_DATA is not set");
    Path::new(&data).join("neox-configs")
}

/// Loads the files that `names` lists between spaces.
fn load(folder: PathBuf, names: &str, sources: Sources) -> Result<Config, Error> {
    let files = names.split(' ').map(Into::into).collect();
    Config::load(&Sources { files, conf_dir: Some(folder), ..sources })
}

fn resolve(folder: PathBuf, names: &str, sources: Sources) -> Result<Run, Error> {
    load(folder, names, sources)?.run()
}

/// Every file under `root`, by its path from there.
fn names_under(root: &Path) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for entry in root.read_dir().unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            names.extend(names_under(&entry.path()).iter().map(|inner| format!("{name}/{inner}")));
        } else {
            names.insert(name);
        }
    }
    names
}

#[test]
fn our_models_resolve_with_our_overlay_and_use_every_key() {
    for model in ["bnb_125M", "laptop"] {
        let run = resolve(ours(), &format!("{model} data"), Sources::default()).unwrap();
        assert_eq!(run.notes, [""; 0], "{model}");
        assert_eq!(run.optimizer.state, StateFormat::LogSpan8);
        assert!(matches!(run.precision, Precision::Fp16(_)));
    }
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn our_bnb_125m_is_the_same_run_as_upstreams() {
    let [ours, upstream] = [ours(), upstream()]
        .map(|folder| Run { notes: vec![], ..resolve(folder, "bnb_125M", flags("")).unwrap() });
    // Ours leaves the timers off, as their waits slow a GPU.
    assert_eq!(Run { wall_clock_breakdown: true, ..ours }, upstream);
    assert_eq!(upstream.model.positions, Positions::Rotary { dims: 64, base: 1e4 });
    assert_eq!(upstream.model.padded_vocab(50_257), 50_304);
    assert_eq!(upstream.steps.train * upstream.batch.global() as u64, 1_280_000);
}

/// The twin of `canonical` in make_fixtures.py.
fn canonical(value: &Value) -> String {
    match value {
        Value::Object(keys) => {
            let pairs: Vec<_> = keys
                .iter()
                .map(|(key, item)| format!("{}:{}", Value::from(&**key), canonical(item)))
                .collect();
            format!("{{{}}}", pairs.join(","))
        }
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(canonical).collect();
            format!("[{}]", items.join(","))
        }
        Value::Number(number) if number.is_f64() => {
            format!("f{:016x}", number.as_f64().unwrap().to_bits())
        }
        other => other.to_string(),
    }
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn every_upstream_file_reads_as_in_pyyaml() {
    let mut compared = BTreeSet::new();
    for (expected, name) in DIGESTS.lines().map(|line| line.split_once(' ').unwrap()) {
        let keys = load(upstream(), name, Sources::default()).unwrap().to_json();
        assert_eq!(format!("{:x}", Sha256::digest(canonical(&keys))), expected, "{name}");
        compared.insert(name.to_owned());
    }
    assert_eq!(compared, names_under(&upstream()));
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn upstreams_overlays_supply_the_paths() {
    let config = load(upstream(), "bnb_125M local_setup", Sources::default()).unwrap();
    assert!(config.origin("data_path").ends_with("local_setup.yml"));
    assert!(matches!(config.run().unwrap().data.tokenizer, Tokenizer::Gpt2 { .. }));

    let data_only = Sources { tokenizer: None, ..flags("") };
    let run = resolve(upstream(), "pythia/70M docker/pythia-paths", data_only).unwrap();
    assert!(matches!(run.data.tokenizer, Tokenizer::Json(_)));
}
