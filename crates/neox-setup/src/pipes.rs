//! Piped data, which only one process can read.

use std::path::Path;
use std::slice;

use neox_config::Config;
use neox_store::Error;

/// Refuses piped data, for a run whose data each of several `readers` needs, such as "ranks".
pub fn refuse_pipes(config: &Config, readers: &str) -> Result<(), Error> {
    let keys = config.to_json();
    let is_data = |key: &str| key.ends_with("data_path") || key.ends_with("data_paths");
    for (key, value) in keys.as_object().into_iter().flatten().filter(|(key, _)| is_data(key)) {
        let paths = value.as_array().map_or(slice::from_ref(value), Vec::as_slice);
        let mut paths = paths.iter().filter_map(|path| path.as_str());
        if let Some(pipe) = paths.find(|path| neox_data::is_pipe(Path::new(path))) {
            let problem = format!(
                "{pipe} is a pipe, which gives its data once, but each of the {readers} reads it; \
                 save it as a file first"
            );
            return Err(Error::input(config.origin(key), problem));
        }
    }
    Ok(())
}
