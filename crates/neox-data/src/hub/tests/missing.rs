//! Files that the model or the cache lacks, with and without a hub to ask.

use super::*;

#[test]
fn offline_uses_a_cache_made_by_python_and_asks_nothing() {
    let server = Server::start(|_| Reply::status(500));
    let offline = |home: &TempDir| hub(&server, home, &[("HF_HUB_OFFLINE", "True")]);
    assert!(failure(&offline(&tempdir().unwrap())).contains("TRANSFORMERS_OFFLINE is set"));
    assert_eq!(fetch(&offline(&downloaded_snapshot())).unwrap(), "python");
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
        _ => lacks(COMMIT),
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

/// A cache as `snapshot_download` leaves it: files and a reference, and no marks.
fn downloaded_snapshot() -> TempDir {
    let home = tempdir().unwrap();
    let repo = home.path().join(REPO_FOLDER);
    let snapshot = repo.join("snapshots").join(COMMIT);
    fs::create_dir_all(&snapshot).unwrap();
    fs::create_dir_all(repo.join("refs")).unwrap();
    fs::write(snapshot.join("config.json"), "python").unwrap();
    fs::write(repo.join("refs/main"), COMMIT).unwrap();
    home
}

fn has(hub: &Hub, revision: &str, name: &str) -> Result<bool> {
    hub.fetch_optional("owner/model", revision, name)
}

fn mark(home: &TempDir, commit: &str, name: &str) -> PathBuf {
    home.path().join(REPO_FOLDER).join(".no_exist").join(commit).join(name)
}

#[test]
fn without_a_hub_a_snapshot_has_just_its_cached_files() {
    for (offline, most_requests) in [("1", 0), ("0", 2)] {
        let (server, home) = (Server::start(|_| Reply::none()), downloaded_snapshot());
        let hub = hub(&server, &home, &[("HF_HUB_OFFLINE", offline)]);
        assert_eq!(fetch(&hub).unwrap(), "python");
        for name in ["chat_template.jinja", "added_tokens.json", "generation_config.json"] {
            assert!(!has(&hub, "main", name).unwrap() && !has(&hub, COMMIT, name).unwrap());
            assert!(!mark(&home, COMMIT, name).exists());
        }
        assert!(has(&hub, "main", "config.json").unwrap());
        assert_eq!(server.requests().len(), most_requests);

        let weights = hub.file("owner/model", "main", "model.safetensors");
        assert!(matches!(weights, Err(Error::Download { .. })));
        assert!(matches!(has(&hub, "step1", "config.json"), Err(Error::Download { .. })));
    }
}

#[test]
fn a_stray_failure_of_a_working_hub_hides_no_optional_file() {
    let server = Server::start(|request| match request.path.ends_with("config.json") {
        true => small_file(COMMIT, "one"),
        false => Reply::status(503),
    });
    let home = tempdir().unwrap();
    let hub = hub(&server, &home, &[]);
    fetch(&hub).unwrap();
    assert!(has(&hub, "main", "added_tokens.json").unwrap_err().to_string().contains("503"));
}

#[test]
fn a_bare_404_leaves_no_mark_and_hides_no_cached_file() {
    let server = Server::start(|_| Reply::status(404).header("x-repo-commit", COMMIT));
    let home = downloaded_snapshot();
    let hub = hub(&server, &home, &[]);
    assert_eq!(fetch(&hub).unwrap(), "python");
    assert!(!has(&hub, "main", "tokenizer.json").unwrap());
    assert!(!home.path().join(REPO_FOLDER).join(".no_exist").exists());
}

#[test]
fn the_hubs_own_denial_is_marked_under_the_commit_that_it_names() {
    let (server, home) = (Server::start(|_| lacks(NEXT_COMMIT)), downloaded_snapshot());
    assert!(!has(&hub(&server, &home, &[]), "main", "config.json").unwrap());
    assert!(mark(&home, NEXT_COMMIT, "config.json").is_file());
    assert!(!mark(&home, COMMIT, "config.json").exists());
    assert!(matches!(fetch(&hub(&server, &home, &[]).offline()), Err(Error::NotOnHub { .. })));
}

#[test]
fn a_wrong_mark_goes_once_the_file_is_found() {
    let (server, home) = (Server::start(|_| small_file(COMMIT, "one")), downloaded_snapshot());
    let mark = mark(&home, COMMIT, "tokenizer.json");
    fs::create_dir_all(mark.parent().unwrap()).unwrap();
    fs::write(&mark, "").unwrap();
    assert!(has(&hub(&server, &home, &[]), "main", "tokenizer.json").unwrap());
    assert!(!mark.exists());
}
