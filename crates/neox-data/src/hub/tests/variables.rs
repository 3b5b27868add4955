//! The environment, as `huggingface_hub` reads it.

use super::*;

#[test]
fn the_more_specific_variable_wins() {
    let folder = tempdir().unwrap();
    let [cache, older, home, xdg] =
        ["cache", "older", "home", "xdg"].map(|name| folder.path().join(name));
    let variables = [
        ("HF_HUB_CACHE", &cache),
        ("HUGGINGFACE_HUB_CACHE", &older),
        ("HF_HOME", &home),
        ("XDG_CACHE_HOME", &xdg),
    ]
    .map(|(name, path)| (name, path.to_str().unwrap()));
    assert_eq!(settings(&variables).unwrap().cache, cache);
    assert_eq!(settings(&variables[1..]).unwrap().cache, older);
    assert_eq!(settings(&variables[2..]).unwrap().cache, home.join("hub"));
    assert_eq!(settings(&variables[3..]).unwrap().cache, xdg.join("huggingface/hub"));
}

#[test]
fn a_bad_variable_is_named() {
    let home = tempdir().unwrap();
    for bad in [
        ("HF_ENDPOINT", "mirror"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "-1"),
        ("HF_HUB_ETAG_TIMEOUT", "soon"),
    ] {
        let error = settings(&[bad, ("HF_HOME", home.path().to_str().unwrap())]).err().unwrap();
        assert!(error.to_string().starts_with(bad.0));
    }
}

#[test]
fn a_path_may_hold_other_variables() {
    let folder = tempdir().unwrap();
    let variables =
        [("SCRATCH", folder.path().to_str().unwrap()), ("HF_HOME", "${SCRATCH}/$UNSET")];
    assert_eq!(settings(&variables).unwrap().cache, folder.path().join("$UNSET/hub"));
}

#[test]
fn either_offline_variable_counts_and_the_hubs_own_wins() {
    let (server, home) = (Server::start(|_| small_file(COMMIT, "one")), tempdir().unwrap());
    let older = ("TRANSFORMERS_OFFLINE", "1");
    assert!(failure(&hub(&server, &home, &[older])).contains("TRANSFORMERS_OFFLINE"));
    assert!(server.requests().is_empty());
    assert_eq!(fetch(&hub(&server, &home, &[older, ("HF_HUB_OFFLINE", "0")])).unwrap(), "one");
}

#[test]
fn the_token_is_the_first_that_is_set_unless_none_is_to_be_sent() {
    let home = tempdir().unwrap();
    fs::write(home.path().join("token"), "saved\r\n").unwrap();
    let variables = [
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("HF_TOKEN", "newer"),
        ("HUGGING_FACE_HUB_TOKEN", "older"),
    ];
    for (skip, token) in [None, Some("newer"), Some("older"), Some("saved")].into_iter().enumerate()
    {
        let server = Server::start(|_| small_file(COMMIT, "one"));
        fetch(&hub(&server, &home, &variables[skip..])).unwrap();
        for request in server.requests() {
            assert_eq!(request.authorization, token.map(|token| format!("Bearer {token}")));
        }
    }
}
