use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use sha2::{Digest, Sha256};
use tempfile::{TempDir, tempdir};

use super::mock::{Reply, Server};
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
    let hub = Hub::new(settings(&[&base, more].concat()).unwrap(), None);
    Hub { first_pause: Duration::ZERO, ..hub }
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
fn offline_uses_a_cache_made_by_python_and_asks_nothing() {
    let (server, home) = (Server::start(|_| Reply::status(500)), tempdir().unwrap());
    let hub = hub(&server, &home, &[("HF_HUB_OFFLINE", "True")]);
    assert!(failure(&hub).contains("HF_HUB_OFFLINE is set"));

    let repo = home.path().join(REPO_FOLDER);
    let snapshot = repo.join("snapshots").join(COMMIT);
    fs::create_dir_all(&snapshot).unwrap();
    fs::create_dir_all(repo.join("refs")).unwrap();
    fs::write(snapshot.join("config.json"), "python").unwrap();
    fs::write(repo.join("refs/main"), COMMIT).unwrap();
    assert_eq!(fetch(&hub).unwrap(), "python");
    assert!(server.requests().is_empty());
}

#[test]
fn the_cache_serves_while_the_hub_is_down() {
    let (server, down) = changing_hub(|| Reply::status(503));
    let (home, empty_home) = (tempdir().unwrap(), tempdir().unwrap());
    fetch(&hub(&server, &home, &[])).unwrap();
    down.store(true, Ordering::SeqCst);
    assert_eq!(fetch(&hub(&server, &home, &[])).unwrap(), "one");
    assert_eq!(server.methods(), ["HEAD", "GET", "HEAD"], "the cache spares the retries");
    assert!(failure(&hub(&server, &empty_home, &[])).contains("503"));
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
fn the_token_goes_to_the_hub_and_not_on_to_storage() {
    let storage = Server::start(|_| Reply { body: "weights", ..Reply::status(200) });
    let (server, home) = (hub_in_front_of(&storage, "weights"), tempdir().unwrap());
    assert_eq!(fetch(&hub(&server, &home, &[("HF_TOKEN", "mock")])).unwrap(), "weights");
    let tokens = |server: &Server| -> Vec<_> {
        server.requests().into_iter().map(|request| request.authorization).collect()
    };
    assert_eq!(tokens(&server), vec![Some("Bearer mock".to_owned()); 2]);
    assert_eq!(tokens(&storage), [None]);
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
fn a_missing_file_has_its_own_error() {
    let (server, home) = (Server::start(|_| Reply::status(404)), tempdir().unwrap());
    let error = fetch(&hub(&server, &home, &[])).unwrap_err();
    assert!(matches!(error, Error::NotOnHub { .. }));
    assert!(error.to_string().starts_with("config.json of owner/model@main was not found"));
}

#[test]
fn a_missing_revision_is_not_a_missing_file() {
    let server = Server::start(|_| Reply::status(404).header("x-error-code", "RevisionNotFound"));
    let home = tempdir().unwrap();
    let error = hub(&server, &home, &[]).first_file("owner/model", "step7", &["a", "b"]);
    assert!(error.unwrap_err().to_string().contains("no such branch"));
    assert_eq!(server.requests().len(), 1);
}

#[test]
fn the_first_file_that_exists_is_taken_online_and_offline() {
    let server = Server::start(|request| match request.path.rsplit('/').next() {
        Some("b" | "c") => small_file(COMMIT, "one"),
        Some("broken") => Reply::status(503),
        _ => Reply::status(404),
    });
    let home = tempdir().unwrap();
    let first = |offline, names: &[&'static str]| {
        let hub = hub(&server, &home, &[("HF_HUB_OFFLINE", offline)]);
        let found = hub.first_file("owner/model", "main", names);
        found.map(|(name, _)| name).map_err(|error| error.to_string())
    };
    assert!(first("0", &["broken", "b"]).unwrap_err().contains("503"));
    assert_eq!(first("0", &["a", "b", "c"]), Ok("b"));
    assert_eq!(first("1", &["a", "b", "c"]), Ok("b"));
    assert!(first("0", &["a", "z"]).unwrap_err().starts_with("a or z of owner/model@main was not"));
    // Offline, a file that the hub has denied is absent, and one never asked for is unknown.
    assert!(first("1", &["z"]).unwrap_err().starts_with("z of owner/model@main was not"));
    assert!(first("1", &["y"]).unwrap_err().contains("HF_HUB_OFFLINE"));
}

#[test]
fn a_download_that_breaks_off_or_stalls_leaves_nothing() {
    for stalls in [false, true] {
        let server =
            Server::start(move |_| Reply { cut_at: Some(2), stalls, ..small_file(COMMIT, "one") });
        let home = tempdir().unwrap();
        let timeout = if stalls { "1" } else { "60" };
        let message = failure(&hub(&server, &home, &[("HF_HUB_DOWNLOAD_TIMEOUT", timeout)]));
        assert!(message.contains("the download broke off"), "{message}");
        assert_eq!(blobs(&home), 0);
    }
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
fn a_download_that_keeps_breaking_off_goes_on_from_where_it_was() {
    let storage = Server::start(|request| {
        let start = request.start.unwrap_or(0);
        let reply = Reply { body: &"weights"[start..], cut_at: Some(1), ..Reply::status(206) };
        reply.header("content-range", format!("bytes {start}-6/7"))
    });
    let (server, home) = (hub_in_front_of(&storage, "weights"), tempdir().unwrap());
    assert_eq!(fetch(&hub(&server, &home, &[])).unwrap(), "weights");
    assert_eq!(storage.requests().len(), 7);
}

#[test]
fn a_server_that_ignores_or_mistakes_a_range_spoils_no_file() {
    let resumed = |status| {
        let storage = Server::start(move |request| match request.start {
            None => Reply { body: "weights", cut_at: Some(3), ..Reply::status(200) },
            Some(_) => Reply { body: "weights", ..Reply::status(status) },
        });
        fetch(&hub(&hub_in_front_of(&storage, "weights"), &tempdir().unwrap(), &[]))
    };
    assert_eq!(resumed(200).unwrap(), "weights");
    assert!(resumed(206).unwrap_err().to_string().contains("another part"));
}

#[test]
fn a_download_of_the_wrong_size_or_content_leaves_nothing() {
    for (body, cause) in [("weight", "6 bytes in place of 7"), ("weighty", "checksum")] {
        let storage = Server::start(move |_| Reply { body, ..Reply::status(200) });
        let (server, home) = (hub_in_front_of(&storage, "weights"), tempdir().unwrap());
        assert!(failure(&hub(&server, &home, &[])).contains(cause));
        assert_eq!(blobs(&home), 0);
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

#[test]
fn the_more_specific_variable_wins() {
    let folder = tempdir().unwrap();
    let [cache, home, xdg] = ["cache", "home", "xdg"].map(|name| folder.path().join(name));
    let variables = [("HF_HUB_CACHE", &cache), ("HF_HOME", &home), ("XDG_CACHE_HOME", &xdg)]
        .map(|(name, path)| (name, path.to_str().unwrap()));
    assert_eq!(settings(&variables).unwrap().cache, cache);
    assert_eq!(settings(&variables[1..]).unwrap().cache, home.join("hub"));
    assert_eq!(settings(&variables[2..]).unwrap().cache, xdg.join("huggingface/hub"));
}

#[test]
fn a_bad_variable_is_named() {
    let home = tempdir().unwrap();
    for bad in [("HF_ENDPOINT", "mirror"), ("HF_HUB_DOWNLOAD_TIMEOUT", "-1")] {
        let error = settings(&[bad, ("HF_HOME", home.path().to_str().unwrap())]).err().unwrap();
        assert!(error.to_string().starts_with(bad.0));
    }
}
