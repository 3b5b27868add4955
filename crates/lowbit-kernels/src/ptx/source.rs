//! Finds the launchable kernels in the crate's source.

use std::fs;
use std::path::{Path, PathBuf};

/// The full path of a `file!()`, which starts at the workspace's root or at the crate's.
pub fn source_file(file: &str) -> PathBuf {
    let roots = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    roots.map(|root| root.join(file)).find(|path| path.exists()).expect("the source is at hand")
}

/// The functions in `file` whose `cube` attribute has `launch` or `launch_unchecked`.
pub fn kernels(file: &Path) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let launchable = text.split(concat!("#[", "cube(")).skip(1).filter_map(|rest| {
        let (options, item) = rest.split_once(")]")?;
        options.split(',').any(|option| option.trim().starts_with("launch")).then_some(item)
    });
    launchable
        .map(|item| {
            let (_, signature) = item.split_once("fn ").expect("a kernel is a function");
            signature.split(['<', '(']).next().unwrap().to_owned()
        })
        .collect()
}

/// CubeCL defines a kernel's type in a module that is named after its function.
pub fn function_name(type_name: &str) -> &str {
    let path = type_name.split('<').next().unwrap();
    path.rsplit("::").nth(1).unwrap_or(path)
}

/// The files at any depth of `folder` that have kernels and no `check!`.
pub fn unchecked_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(unchecked_files(&path));
        } else if path.extension() == Some("rs".as_ref()) && !kernels(&path).is_empty() {
            let text = fs::read_to_string(&path).unwrap();
            if !text.lines().any(|line| line.starts_with("crate::ptx::check!(")) {
                files.push(path);
            }
        }
    }
    files
}
