//! The hub's environment variables.

use std::ffi::OsString;
use std::path::PathBuf;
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
    /// The same, when asking whether a file has changed.
    pub metadata_timeout: Duration,
}

impl Settings {
    /// Reads the variables through `lookup`. An empty one counts as unset.
    pub(super) fn read(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let variable = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name| variable(name).map(|value| value.to_string_lossy().trim().to_owned());
        let is_on = |value: String| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true");
        // Python expands `$NAME` too, which a Dockerfile or a `.env` file may have left in.
        let path = |name| {
            let path = variable(name)?.into_string().map_or_else(PathBuf::from, |path| {
                shellexpand::env_with_context_no_errors(&path, |name| {
                    lookup(name)?.into_string().ok()
                })
                .into_owned()
                .into()
            });
            Some(expand_home(path))
        };

        // The Python library uses ~/.cache on every system, so `dirs::cache_dir` would miss it.
        let home = path("HF_HOME")
            .or_else(|| Some(path("XDG_CACHE_HOME")?.join("huggingface")))
            .or_else(|| Some(dirs::home_dir()?.join(".cache").join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let cache = path("HF_HUB_CACHE")
            .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| in_home("hub"))
            .ok_or_else(|| Error::Invalid("this user has no home folder; set HF_HOME".into()))?;
        let given = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
        let token = match given.filter(|token| !token.is_empty()) {
            // Every token here is implicit, as no flag takes one.
            _ if text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on) => None,
            None => {
                path("HF_TOKEN_PATH").or_else(|| in_home("token")).map_or(Ok(None), read_token)?
            }
            given => given,
        };
        let seconds = |name| text(name).map(|seconds| parse_timeout(name, &seconds)).transpose();
        let timeout = seconds("HF_HUB_DOWNLOAD_TIMEOUT")?.unwrap_or(DEFAULT_TIMEOUT);
        Ok(Self {
            endpoint: parse_endpoint(text("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT))?,
            token: token.filter(|token| !token.is_empty()),
            cache,
            offline: text("HF_HUB_OFFLINE")
                .or_else(|| text("TRANSFORMERS_OFFLINE"))
                .is_some_and(is_on),
            timeout,
            metadata_timeout: seconds("HF_HUB_ETAG_TIMEOUT")?.unwrap_or(timeout),
        })
    }
}

fn read_token(file: PathBuf) -> Result<Option<String>> {
    match fs::read_to_string(&file) {
        Ok(token) => Ok(Some(token.trim().to_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::reading(&file)(error)),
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

fn parse_timeout(name: &str, seconds: &str) -> Result<Duration> {
    match seconds.parse::<f64>() {
        // As for the Python library.
        Ok(0.0) => Ok(DEFAULT_TIMEOUT),
        Ok(seconds) if seconds > 0.0 => {
            Ok(Duration::from_secs_f64(seconds.min(MAX_TIMEOUT_SECONDS)))
        }
        _ => Err(Error::Invalid(format!(
            "{name} is {seconds:?}, but must be a positive number of seconds"
        ))),
    }
}
