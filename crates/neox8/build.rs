//! Gathers the demo's training text: the project's docs, and the source of its libraries.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const SOURCES: [&str; 8] = [
    "../../README.md",
    "../../docs",
    "../burn-lowbit/src",
    "../lowbit-kernels/src",
    "../neox-config/src",
    "../neox-data/src",
    "../neox-model/src",
    "../neox-train/src",
];

fn gather(path: &Path, text: &mut String) -> io::Result<()> {
    if path.is_dir() {
        let mut entries: Vec<_> =
            fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
        entries.sort();
        entries.iter().try_for_each(|entry| gather(entry, text))?;
    } else if path.extension().is_some_and(|extension| extension == "md" || extension == "rs") {
        // Without indentation, which a small model would spend its minute on.
        text.extend(fs::read_to_string(path)?.lines().flat_map(|line| [line.trim_start(), "\n"]));
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let mut text = String::new();
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
        gather(Path::new(source), &mut text)?;
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    fs::write(out.join("demo.txt"), text)
}
