mod downloads;
mod missing;
mod variables;

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use sha2::{Digest, Sha256};
use tempfile::{TempDir, tempdir};

use super::mock::{Reply, Request, Server};
use super::*;

const COMMIT: &str = "1111111111111111111111111111111111111111";
const NEXT_COMMIT: &str = "2222222222222222222222222222222222222222";
const REPO_FOLDER: &str = "hub/models--owner--model";

fn settings(variables: &[(&str, &str)]) -> Result<Settings> {
    Settings::read(|name| {
        variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into())
    })
}

/// A hub that sees nothing of the real environment, and retries at once.
fn hub(server: &Server, home: &TempDir, more: &[(&str, &str)]) -> Hub {
    let base = [("HF_ENDPOINT", &*server.address), ("HF_HOME", home.path().to_str().unwrap())];
    let mut hub = Hub::new(settings(&[&base, more].concat()).unwrap(), None);
    hub.client.first_pause = Duration::ZERO;
    hub
}

fn fetch(hub: &Hub) -> Result<String> {
    hub.file("owner/model", "main", "config.json").map(|path| fs::read_to_string(path).unwrap())
}

fn failure(hub: &Hub) -> String {
    fetch(hub).unwrap_err().to_string()
}

fn small_file(commit: &str, body: &'static str) -> Reply {
    Reply { body, ..Reply::status(200) }
        .header("x-repo-commit", commit)
        .header("etag", format!("W/\"tag-{body}\""))
}

/// What the hub itself says of a file that `commit` does not have.
fn lacks(commit: &str) -> Reply {
    Reply::status(404).header("x-error-code", "EntryNotFound").header("x-repo-commit", commit)
}

/// A hub that sends requests for a large file on to `storage`.
fn hub_in_front_of(storage: &Server, content: &'static str) -> Server {
    let location = format!("{}/signed?until=later", storage.address);
    Server::start(move |_| {
        Reply::status(302)
            .header("x-repo-commit", COMMIT)
            .header("x-linked-etag", format!("\"{:x}\"", Sha256::digest(content)))
            .header("x-linked-size", content.len())
            .header("location", &location)
    })
}

/// A hub that gives "one", and `later` after the switch is set.
fn changing_hub(later: fn() -> Reply) -> (Server, Arc<AtomicBool>) {
    let switch = Arc::new(AtomicBool::new(false));
    let changed = Arc::clone(&switch);
    let answer = move |_: &_| match changed.load(Ordering::SeqCst) {
        true => later(),
        false => small_file(COMMIT, "one"),
    };
    (Server::start(answer), switch)
}

fn blobs(home: &TempDir) -> usize {
    fs::read_dir(home.path().join(REPO_FOLDER).join("blobs")).unwrap().count()
}

#[test]
fn a_file_is_downloaded_once_into_the_standard_layout() {
    let (server, home) = (Server::start(|_| small_file(COMMIT, "one")), tempdir().unwrap());
    let hub = hub(&server, &home, &[]);
    for _ in 0..2 {
        hub.file("owner/model", "refs/pr/1", "sub/a b.json").unwrap();
    }
    let read = |path: &str| fs::read_to_string(home.path().join(REPO_FOLDER).join(path)).unwrap();
    assert_eq!(read("refs/refs/pr/1"), COMMIT);
    assert_eq!(read("blobs/tag-one"), "one");
    assert_eq!(read(&format!("snapshots/{COMMIT}/sub/a b.json")), "one");
    assert_eq!(server.methods(), ["HEAD", "GET", "HEAD"]);
    let requests = server.requests();
    assert_eq!(requests[0].path, "/owner/model/resolve/refs%2Fpr%2F1/sub/a%20b.json");
    assert_eq!(requests[1].path, format!("/owner/model/resolve/{COMMIT}/sub/a%20b.json"));
}

#[test]
fn a_moved_branch_gives_the_new_file_and_a_cached_commit_needs_no_request() {
    let (server, moved) = changing_hub(|| small_file(NEXT_COMMIT, "two"));
    let home = tempdir().unwrap();
    let hub = hub(&server, &home, &[]);
    assert_eq!(fetch(&hub).unwrap(), "one");
    moved.store(true, Ordering::SeqCst);
    assert_eq!(fetch(&hub).unwrap(), "two");
    let pinned = hub.file("owner/model", COMMIT, "config.json").unwrap();
    assert_eq!(fs::read_to_string(pinned).unwrap(), "one");
    assert_eq!(server.requests().len(), 4);
}

#[test]
fn a_deleted_blob_is_downloaded_again() {
    let (server, home) = (Server::start(|_| small_file(COMMIT, "one")), tempdir().unwrap());
    let hub = hub(&server, &home, &[]);
    fetch(&hub).unwrap();
    fs::remove_file(home.path().join(REPO_FOLDER).join("blobs/tag-one")).unwrap();
    assert_eq!(fetch(&hub).unwrap(), "one");
}

#[test]
fn a_renamed_model_is_followed_with_the_token_from_its_file() {
    let server = Server::start(|request| match request.path.strip_prefix("/owner/model") {
        Some(rest) => Reply::status(307).header("location", format!("/owner/renamed{rest}")),
        None if request.authorization.as_deref() == Some("Bearer saved") => {
            small_file(COMMIT, "one")
        }
        None => Reply::status(401),
    });
    let home = tempdir().unwrap();
    assert!(failure(&hub(&server, &home, &[])).contains("set HF_TOKEN"));
    fs::write(home.path().join("token"), "saved\n").unwrap();
    assert_eq!(fetch(&hub(&server, &home, &[])).unwrap(), "one");
}

#[test]
fn faults_that_may_pass_are_retried_three_times_and_refusals_are_not() {
    let cases: [(fn() -> Reply, _, _); 5] = [
        (Reply::none, 4, "check the network"),
        (|| Reply::status(503), 4, "try again later"),
        (|| Reply::status(429), 4, "set HF_TOKEN"),
        (|| Reply::status(403), 1, "private or gated"),
        (|| Reply::status(407), 1, "any proxy"),
    ];
    for (fault, attempts, advice) in cases {
        let served = AtomicUsize::new(0);
        // The last attempt of the second fetch is the first to work.
        let server = Server::start(move |_| match served.fetch_add(1, Ordering::SeqCst) {
            earlier if earlier < 2 * attempts - 1 => fault(),
            _ => small_file(COMMIT, "one"),
        });
        let home = tempdir().unwrap();
        let message = failure(&hub(&server, &home, &[]));
        assert!(message.contains(advice), "{message}");
        assert_eq!(server.requests().len(), attempts);
        assert_eq!(fetch(&hub(&server, &home, &[])).unwrap(), "one");
    }
}

#[test]
fn a_server_that_is_no_hub_is_an_error() {
    let cases: [(fn() -> Reply, _); 4] = [
        (|| Reply::status(200), "check HF_ENDPOINT"),
        (|| small_file("../elsewhere", "one"), "check HF_ENDPOINT"),
        (|| small_file(COMMIT, "/../elsewhere"), "check HF_ENDPOINT"),
        (|| Reply::status(302).header("location", "/again"), "more than 10 redirects"),
    ];
    for (reply, cause) in cases {
        let (server, home) = (Server::start(move |_| reply()), tempdir().unwrap());
        assert!(failure(&hub(&server, &home, &[])).contains(cause));
        assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);
    }
}

#[test]
fn names_that_would_leave_the_cache_are_refused_unasked() {
    let (server, home) = (Server::start(|_| small_file(COMMIT, "one")), tempdir().unwrap());
    let hub = hub(&server, &home, &[]);
    for [repo, revision, name] in [
        ["../model", "main", "a"],
        ["a/b/c", "main", "a"],
        ["", "main", "a"],
        ["owner/model", "..", "a"],
        ["owner/model", "main", "../a"],
        ["owner/model", "main", "/a"],
    ] {
        assert!(matches!(hub.file(repo, revision, name), Err(Error::Invalid(_))));
    }
    assert!(server.requests().is_empty());
}
