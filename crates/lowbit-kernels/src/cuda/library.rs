//! Finds a library of NVIDIA's where its installers leave it: on the loader's path, in a toolkit, or in
//! the wheels that PyTorch brings. cudarc looks only in the first, and for one major version.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::{env, fs, iter};

/// Defines a struct of a library's functions, which [`find`] can load.
macro_rules! functions {
    ($name:ident { $($field:ident = $symbol:literal: fn($($argument:ty),*) -> $result:ty;)+ }) => {
        pub(crate) struct $name {
            /// A path, or a name that the loader found.
            pub file: String,
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl $name {
            fn load(path: &std::path::Path) -> Result<Self, libloading::Error> {
                // SAFETY: NVIDIA's libraries ask nothing of who loads them. The signatures are those
                // of their headers, and a library that is used is never unloaded.
                unsafe {
                    let library = libloading::Library::new(path)?;
                    let file = path.display().to_string();
                    let functions = Self { file, $($field: *library.get($symbol)?,)+ };
                    std::mem::forget(library);
                    Ok(functions)
                }
            }
        }
    };
}
pub(super) use functions;

/// The first file with one of `names` that `load` takes. Otherwise, why those that exist were not taken.
pub(super) fn find<T>(
    names: &[String],
    load: impl Fn(&Path) -> Result<T, String>,
) -> Result<T, String> {
    static WHEELS: LazyLock<Vec<PathBuf>> = LazyLock::new(wheel_folders);
    // Python starts only if it is needed.
    let wheels = iter::once_with(|| WHEELS.clone()).flatten();
    let folders = iter::once(PathBuf::new()).chain(toolkit_folders()).chain(wheels);
    let mut refusals = String::new();
    for path in folders.flat_map(|folder| names.iter().map(move |name| folder.join(name))) {
        match load(&path) {
            Ok(library) => return Ok(library),
            Err(why) if path.is_absolute() && path.exists() => {
                refusals += &format!(" ({}: {why})", path.display());
            }
            Err(_) => {}
        }
    }
    let places = "on the library path, in a CUDA toolkit or among python3's packages";
    Err(format!("found no {} {places}{refusals}", names.join(" or ")))
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut all: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()).collect();
    all.sort_by(|a, b| b.cmp(a));
    all
}

fn toolkit_folders() -> impl Iterator<Item = PathBuf> {
    let named = ["CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let mut versioned = children(Path::new("/usr/local"));
    versioned.retain(|path| path.to_string_lossy().starts_with("/usr/local/cuda-"));
    let usual = ["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from);
    let roots = named.map(PathBuf::from).chain(usual).chain(versioned);
    roots
        .filter(|root| root.is_absolute())
        .flat_map(|root| ["lib64", "lib"].map(|it| root.join(it)))
}

/// No library is taken from the working directory, which Python names by a relative path.
fn wheel_folders() -> Vec<PathBuf> {
    let script = r"import sys; print(*sys.path, sep='\n')";
    let output = Command::new("python3").args(["-c", script]).stdin(Stdio::null()).output();
    let paths =
        output.map(|it| String::from_utf8_lossy(&it.stdout).into_owned()).unwrap_or_default();
    let packages = paths.lines().map(Path::new).filter(|path| path.is_absolute());
    packages.flat_map(|path| children(&path.join("nvidia"))).map(|it| it.join("lib")).collect()
}
