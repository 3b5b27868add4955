//! Content that breaks off, is resumed or is wrong.

use super::*;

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
fn a_download_that_keeps_breaking_off_goes_on_from_where_it_was() {
    let storage = Server::start(|request| Reply { cut_at: Some(1), ..rest_of_weights(request) });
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

/// Honours ranges, and sends all that is asked for.
fn rest_of_weights(request: &Request) -> Reply {
    let start = request.start.unwrap_or(0);
    let reply = Reply { body: &"weights"[start..], ..Reply::status(206) };
    reply.header("content-range", format!("bytes {start}-6/7"))
}

fn starts(storage: &Server) -> Vec<usize> {
    storage.requests().iter().map(|request| request.start.unwrap_or(0)).collect()
}

fn leave_draft(home: &TempDir, etag: &str, content: &str) {
    let blobs = home.path().join(REPO_FOLDER).join("blobs");
    fs::create_dir_all(&blobs).unwrap();
    fs::write(blobs.join(format!("{etag}.incomplete")), content).unwrap();
}

#[test]
fn a_later_run_goes_on_from_a_download_that_failed() {
    let failing = Server::start(|request| match request.start {
        None => Reply { body: "weights", cut_at: Some(3), ..Reply::status(200) },
        Some(_) => Reply::status(503),
    });
    let (home, storage) = (tempdir().unwrap(), Server::start(rest_of_weights));
    assert!(failure(&hub(&hub_in_front_of(&failing, "weights"), &home, &[])).contains("503"));
    assert_eq!(fetch(&hub(&hub_in_front_of(&storage, "weights"), &home, &[])).unwrap(), "weights");
    assert_eq!((starts(&storage), blobs(&home)), (vec![3], 1));
}

#[test]
fn whatever_a_kill_has_left_gives_the_right_file_and_no_draft() {
    let cases: [(_, &[usize]); 5] = [
        ("", &[0]),
        ("weig", &[4]),
        ("weights", &[]),
        ("weights and more", &[]),
        ("w\0\0", &[3, 0]),
    ];
    for (left, asked) in cases {
        let (home, storage) = (tempdir().unwrap(), Server::start(rest_of_weights));
        leave_draft(&home, &format!("{:x}", Sha256::digest("weights")), left);
        let server = hub_in_front_of(&storage, "weights");
        assert_eq!(fetch(&hub(&server, &home, &[])).unwrap(), "weights");
        assert_eq!((&starts(&storage)[..], blobs(&home)), (asked, 1), "{left:?}");
    }
    // With no checksum, nothing vouches for a draft.
    let (server, home) = (Server::start(|_| small_file(COMMIT, "one")), tempdir().unwrap());
    leave_draft(&home, "tag-one", "another");
    assert_eq!(fetch(&hub(&server, &home, &[])).unwrap(), "one");
    assert_eq!(blobs(&home), 1);
}

#[test]
fn several_ranks_download_a_file_once() {
    let (home, storage) = (tempdir().unwrap(), Server::start(rest_of_weights));
    let server = hub_in_front_of(&storage, "weights");
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(fetch(&hub(&server, &home, &[])).unwrap(), "weights"));
        }
    });
    assert_eq!((starts(&storage), blobs(&home)), (vec![0], 1));
}

#[test]
fn a_404_from_storage_is_a_failure_and_not_a_missing_file() {
    let (storage, home) = (Server::start(|_| Reply::status(404)), tempdir().unwrap());
    let hub = hub(&hub_in_front_of(&storage, "weights"), &home, &[]);
    let error = hub.fetch_optional("owner/model", "main", "weights").unwrap_err();
    assert!(matches!(error, Error::Download { .. }), "{error}");
    assert_eq!(blobs(&home), 0);
}
