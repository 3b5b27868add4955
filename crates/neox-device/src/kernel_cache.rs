//! Keeps CubeCL's tuning results and compiled kernels from one run to the next.
//!
//! Left alone, CubeCL keeps no kernels, and writes into whatever Cargo project it is run in.

use std::sync::OnceLock;

use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig as Settings, RuntimeConfig};

/// Sets CubeCL up, once, and must come before its first device. Returns a note if nothing can be
/// kept: CubeCL then caches in memory, and says so only to a logger.
pub(super) fn configure() -> Option<&'static str> {
    static NOTE: OnceLock<Option<String>> = OnceLock::new();
    let note = NOTE.get_or_init(|| {
        // This leaves alone the settings of a program that has already made its own.
        Settings::try_set(from_users_file().unwrap_or_else(defaults).override_from_env());
        let error = neox_metrics::check_writable(&cubecl::environment::root()).err()?;
        Some(format!("kernels will be compiled and tuned afresh in each run: {error}"))
    });
    note.as_deref()
}

fn defaults() -> Settings {
    let mut settings = Settings::default();
    settings.compilation.cache = true;
    settings.environment.path = neox_data::cache_folder()
        .map_or(CacheConfig::Global, |folder| CacheConfig::Directory(folder.join("kernels")));
    settings
}

/// The file that CubeCL itself would find. Its own search does not say whether there was one.
fn from_users_file() -> Option<Settings> {
    std::env::current_dir().ok()?.ancestors().find_map(|folder| {
        let whole = |name: &&str| Settings::from_file_path(folder.join(name)).ok();
        let part = |&(name, section): &(&str, &str)| {
            Settings::from_section_file_path(folder.join(name), section).ok()
        };
        let found = Settings::file_names().iter().find_map(whole);
        found.or_else(|| Settings::section_file_names().iter().find_map(part))
    })
}
