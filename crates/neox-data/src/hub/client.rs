//! The hub's HTTP protocol.

use std::io::Read;
use std::thread;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{Method, Request, Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::settings::Settings;
use super::{HubFile, is_commit, is_plain_name};
use crate::progress::note;
use crate::{Error, Result};

const MAX_REDIRECTS: usize = 10;
const RETRIES: u32 = 3;
const ERROR_CODE: &str = "x-error-code";
const CHECK_ENDPOINT: &str = "check HF_ENDPOINT and any proxy";
const ESCAPED_IN_REVISION: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const ESCAPED_IN_NAME: &AsciiSet = &ESCAPED_IN_REVISION.remove(b'/');

/// What the hub says of a file. `commit` and `etag` are safe as file names.
pub(super) struct Metadata {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

pub(super) enum Answer {
    Found(Metadata),
    /// The hub itself says that the model has no such file, and in which commit.
    Lacks {
        commit: Option<String>,
    },
    /// A bare 404. A mirror says that of a missing file, and a faulty proxy of any.
    NotFound,
}

pub(super) struct Client {
    agent: Agent,
    pub settings: Settings,
    /// The wait before the first retry. Each later one doubles it.
    pub first_pause: Duration,
}

impl Client {
    pub(super) fn new(settings: Settings, proxy: Option<Proxy>) -> Self {
        let timeout = Some(settings.timeout);
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .proxy(proxy)
            .user_agent(concat!("neox8/", env!("CARGO_PKG_VERSION")))
            // Sizes and checksums are those of the file itself.
            .accept_encoding("identity")
            .http_status_as_error(false)
            // Followed by hand: a redirect carries the metadata, and may lead off the hub.
            .max_redirects(0)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout)
            .timeout_per_write(timeout)
            .build();
        Self { agent: config.into(), settings, first_pause: Duration::from_secs(1) }
    }

    /// What `attempt` gives, unless that is a fault that may pass and retries are left.
    pub(super) fn retrying<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        for retry in 0..RETRIES {
            match attempt() {
                Err(Error::Download { file, cause, advice: _, may_pass: true }) => {
                    let pause = self.first_pause * (1 << retry);
                    note(format_args!("{file}: {cause}; trying again in {pause:?}"));
                    thread::sleep(pause);
                }
                outcome => return outcome,
            }
        }
        attempt()
    }

    pub(super) fn metadata(&self, file: &HubFile) -> Result<Answer> {
        // A large file's tag and size are on the redirect to its storage, not on the file.
        let is_linked = |response: &Response<Body>| header(response, "x-linked-etag").is_some();
        let is_missing = |response: &Response<Body>| {
            response.status() == StatusCode::NOT_FOUND
                && matches!(header(response, ERROR_CODE), None | Some("EntryNotFound"))
        };
        let is_enough = |response: &Response<Body>| {
            response.status().is_redirection() && is_linked(response) || is_missing(response)
        };
        let route = route(file, "resolve", file.revision);
        let response = self.follow(Method::HEAD, file, &route, 0, is_enough)?;
        let commit = header(&response, "x-repo-commit").filter(|commit| is_commit(commit));
        if is_missing(&response) {
            return Ok(match header(&response, ERROR_CODE) {
                Some(_) => Answer::Lacks { commit: commit.map(str::to_owned) },
                None => Answer::NotFound,
            });
        }
        let (etag, size) = if is_linked(&response) {
            ("x-linked-etag", "x-linked-size")
        } else {
            ("etag", "content-length")
        };
        let etag = header(&response, etag)
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'))
            .filter(|etag| is_plain_name(etag));
        let (commit, etag) = commit.zip(etag).ok_or_else(|| {
            let cause =
                format!("{} named no commit and tag, as a hub does", self.settings.endpoint);
            file.failed(cause, CHECK_ENDPOINT)
        })?;
        let size = header(&response, size).and_then(|size| size.parse().ok());
        Ok(Answer::Found(Metadata { commit: commit.to_owned(), etag: etag.to_owned(), size }))
    }

    /// The file at `commit`, since its branch may have moved since `metadata`. It comes from byte
    /// `start` on, unless the flag says that the server sends the whole.
    pub(super) fn content(
        &self,
        file: &HubFile,
        commit: &str,
        start: u64,
    ) -> Result<(impl Read + use<>, bool)> {
        let route = route(file, "resolve", commit);
        let response = self.follow(Method::GET, file, &route, start, |_| false)?;
        let is_whole = response.status() != StatusCode::PARTIAL_CONTENT;
        let is_rest = |range: &str| range.starts_with(&format!("bytes {start}-"));
        if !is_whole && !header(&response, "content-range").is_some_and(is_rest) {
            return Err(file.failed("another part came than was asked for", CHECK_ENDPOINT));
        }
        Ok((response.into_body().into_reader(), is_whole))
    }

    /// The paths of the entries of `folder`, which need not be there.
    pub(super) fn list(&self, folder: &HubFile) -> Result<Vec<String>> {
        let route = format!("api/models/{}", route(folder, "tree", folder.revision));
        let is_missing = |response: &Response<Body>| response.status() == StatusCode::NOT_FOUND;
        let mut response = self.follow(Method::GET, folder, &route, 0, is_missing)?;
        if is_missing(&response) {
            return Ok(Vec::new());
        }
        let body = response.body_mut().read_to_vec();
        let body = body.map_err(|error| folder.interrupted(error.to_string(), CHECK_ENDPOINT))?;
        let entries: Vec<serde_json::Value> = serde_json::from_slice(&body)
            .map_err(|_| folder.failed("the answer is no list of files", CHECK_ENDPOINT))?;
        Ok(entries.iter().filter_map(|entry| Some(entry["path"].as_str()?.to_owned())).collect())
    }

    /// Follows redirects up to a success, or up to an answer that `is_enough`.
    fn follow(
        &self,
        method: Method,
        file: &HubFile,
        route: &str,
        start: u64,
        is_enough: impl Fn(&Response<Body>) -> bool,
    ) -> Result<Response<Body>> {
        let first: Uri = format!("{}/{route}", self.settings.endpoint)
            .parse()
            .map_err(|error| file.failed(error, CHECK_ENDPOINT))?;

        let mut address = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let on_hub =
                address.scheme() == first.scheme() && address.authority() == first.authority();
            let mut request = Request::builder().method(&method).uri(&address);
            if let Some(token) = self.settings.token.as_ref().filter(|_| on_hub) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            let mut request = request
                .body(())
                .map_err(|_| file.failed("the token is not one line of text", "check HF_TOKEN"))?;
            if method == Method::HEAD {
                let timeout = Some(self.settings.metadata_timeout);
                let config = self.agent.configure_request(request).timeout_resolve(timeout);
                request = config.timeout_connect(timeout).timeout_per_read(timeout).build();
            }
            let response = self.agent.run(request).map_err(|error| {
                file.interrupted(
                    format!("{} cannot be reached ({error})", address.host().unwrap_or_default()),
                    "check the network and any proxy, set HF_ENDPOINT to a mirror, or give a path \
                     to a copy",
                )
            })?;

            let status = response.status();
            if status.is_success() || is_enough(&response) {
                return Ok(response);
            }
            if !status.is_redirection() {
                return Err(self.refusal(file, &response));
            }
            address = header(&response, "location")
                .and_then(|location| resolve(&address, location))
                .ok_or_else(|| file.failed("a redirect has no usable address", CHECK_ENDPOINT))?;
        }
        Err(file.failed(format!("there were more than {MAX_REDIRECTS} redirects"), CHECK_ENDPOINT))
    }

    fn refusal(&self, file: &HubFile, response: &Response<Body>) -> Error {
        let status = response.status();
        let cause = format!("the answer was {status}");
        let advice = match (status.as_u16(), &self.settings.token) {
            (404, _) => match header(response, ERROR_CODE) {
                Some("RevisionNotFound") => "the model has no such branch, tag or commit",
                Some("RepoNotFound") => "there is no such model",
                _ => CHECK_ENDPOINT,
            },
            // The hub answers a misspelt name so too, not to reveal private models.
            (401 | 403, None) => {
                "check the name, and set HF_TOKEN if the model is private or gated"
            }
            (401 | 403, Some(_)) => "check the name, and that your token gives access to the model",
            (429, None) => {
                return file
                    .interrupted(cause, "try again later, or set HF_TOKEN to be allowed more");
            }
            (408 | 429 | 500.., _) => return file.interrupted(cause, "try again later"),
            _ => CHECK_ENDPOINT,
        };
        file.failed(cause, advice)
    }
}

/// The part of an address that asks for `file` by `verb`.
fn route(file: &HubFile, verb: &str, revision: &str) -> String {
    let revision = utf8_percent_encode(revision, ESCAPED_IN_REVISION);
    format!("{}/{verb}/{revision}/{}", file.repo, utf8_percent_encode(file.name, ESCAPED_IN_NAME))
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The address that a `Location` header names: a whole one, or a path from the root.
fn resolve(base: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
    let address = match location.as_bytes() {
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{authority}{location}"),
        _ => location.to_owned(),
    };
    address.parse().ok().filter(|address: &Uri| address.scheme().is_some())
}
