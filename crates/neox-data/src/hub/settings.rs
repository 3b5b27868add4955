//! The hub's environment variables.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use ureq::http::Uri;

use crate::files::expand_home;
use crate::{Error, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// People set huge timeouts to mean "never", and those overflow a clock.
const MAX_TIMEOUT_SECONDS: f64 = 86_400.0;

/// Has no `Debug`, so that the token cannot reach a log.
pub(super) struct Settings {
    /// Has no trailing slash.
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub offline: bool,
    /// The longest silence, not the longest download.
    pub timeout: Duration,
}

impl Settings {
    /// Reads the variables through `lookup`. An empty one counts as unset.
    pub(super) fn read(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let variable = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name| variable(name).map(|value| value.to_string_lossy().trim().to_owned());
        let path = |name| variable(name).map(|value| expand_home(value.into()));

        // The Python library uses ~/.cache on every system, so `dirs::cache_dir` would miss it.
        let home = path("HF_HOME")
            .or_else(|| Some(path("XDG_CACHE_HOME")?.join("huggingface")))
            .or_else(|| Some(dirs::home_dir()?.join(".cache").join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let cache = path("HF_HUB_CACHE")
            .or_else(|| in_home("hub"))
            .ok_or_else(|| Error::Invalid("this user has no home folder; set HF_HOME".into()))?;
        let token = match (text("HF_TOKEN"), path("HF_TOKEN_PATH").or_else(|| in_home("token"))) {
            (None, Some(file)) => read_token(&file)?,
            (token, _) => token,
        };
        let is_true = |value: String| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true");
        Ok(Self {
            endpoint: parse_endpoint(text("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT))?,
            token: token.filter(|token| !token.is_empty()),
            cache,
            offline: text("HF_HUB_OFFLINE").is_some_and(is_true),
            timeout: text("HF_HUB_DOWNLOAD_TIMEOUT")
                .map_or(Ok(DEFAULT_TIMEOUT), |seconds| parse_timeout(&seconds))?,
        })
    }
}

fn read_token(file: &Path) -> Result<Option<String>> {
    match fs::read_to_string(file) {
        Ok(token) => Ok(Some(token.trim().to_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::reading(file)(error)),
    }
}

fn parse_endpoint(endpoint: &str) -> Result<String> {
    match endpoint.parse::<Uri>() {
        Ok(uri) if matches!(uri.scheme_str(), Some("http" | "https")) => {
            Ok(endpoint.trim_end_matches('/').to_owned())
        }
        _ => Err(Error::Invalid(format!(
            "HF_ENDPOINT is {endpoint:?}, but must be an address such as {DEFAULT_ENDPOINT}"
        ))),
    }
}

fn parse_timeout(seconds: &str) -> Result<Duration> {
    match seconds.parse::<f64>() {
        Ok(seconds) if seconds > 0.0 => {
            Ok(Duration::from_secs_f64(seconds.min(MAX_TIMEOUT_SECONDS)))
        }
        _ => Err(Error::Invalid(format!(
            "HF_HUB_DOWNLOAD_TIMEOUT is {seconds:?}, but must be a positive number of seconds"
        ))),
    }
}
