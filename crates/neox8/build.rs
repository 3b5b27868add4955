//! Gathers the demo's config and training text: the project's docs, and its libraries' source.
//!
//! Both are reached through links inside this crate, which `cargo package` replaces with copies.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const CONFIGS: &str = "configs";
const TEXT: &str = "demo-text";

/// The folder that `link` stands for. Where Git cannot make links, as on Windows by default, it
/// writes a file that holds the target's path.
fn linked_folder(link: &Path) -> io::Result<PathBuf> {
    let is_file = link.is_file();
    let folder = if is_file {
        link.with_file_name(".").join(fs::read_to_string(link)?)
    } else {
        link.to_owned()
    };
    println!("cargo::rerun-if-changed={}", folder.display());
    Ok(folder)
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut entries: Vec<_> =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    entries.sort();
    Ok(entries)
}

fn gather(folder: &Path, text: &mut String) -> io::Result<()> {
    for path in entries(folder)? {
        if path.is_dir() {
            gather(&path, text)?;
        } else if path.extension().is_some_and(|extension| extension == "md" || extension == "rs") {
            // Without indentation, which a small model would spend its minute on.
            text.extend(
                fs::read_to_string(path)?.lines().flat_map(|line| [line.trim_start(), "\n"]),
            );
        }
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    let config = fs::read(linked_folder(Path::new(CONFIGS))?.join("demo.yml"))?;
    fs::write(out.join("demo.yml"), config)?;

    let mut text = String::new();
    for link in entries(Path::new(TEXT))? {
        gather(&linked_folder(&link)?, &mut text)?;
    }
    fs::write(out.join("demo.txt"), text)
}
