//! The limits that the manual states, from both sides.

use neox_config::{Config, Error, Sources};

use crate::{assert_error, flags, load};

fn parse(text: &str) -> Result<Config, Error> {
    Config::load_text("a.yml", text, &Sources::default())
}

fn nested(depth: usize) -> String {
    "[".repeat(depth) + &"]".repeat(depth)
}

#[test]
fn a_file_nests_32_deep() {
    parse(&format!("a: {}", nested(31))).unwrap();
    assert_error(parse(&format!("a: 1\nb: {}", nested(32))), &["a.yml", "32 deep", "line 2"]);
    assert_error(parse(&format!("a:\n{}", "- ".repeat(100_000))), &["a.yml", "32 deep"]);
}

#[test]
fn aliases_count_towards_the_depth() {
    let text = format!("a: &a {}\nb: {}", nested(20), nested(20).replace("[]", "[*a]"));
    assert_error(parse(&text), &["a.yml", "32 deep"]);
}

#[test]
fn the_names_of_a_dotted_key_count_towards_the_depth() {
    let set = |names: usize, depth: usize| {
        let key = format!("flops_profiler{}", ".a".repeat(names - 1));
        load("", &flags(&format!("{key}={}", nested(depth))))
    };
    set(16, 16).unwrap();
    assert_error(set(16, 17), &["--set flops_profiler.a", "32 deep"]);
    assert_error(set(50_000, 1), &["--set flops_profiler.a", "32 deep"]);
}

#[test]
fn aliases_cannot_multiply_a_small_file() {
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(10));
    let laughs = "a0: &a0 ha\n".to_owned() + &(1..10).map(level).collect::<String>();
    assert_error(parse(&laughs), &["a.yml", "aliases expanded", "250000 keys and values"]);

    let long = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a, ".repeat(50));
    assert_error(parse(&long), &["a.yml", "aliases expanded", "4 MiB", "line 2"]);
}

#[test]
fn a_blend_of_ten_thousand_data_sets_is_far_from_the_limits() {
    let paths: String = (0..10_000).map(|n| format!("- /data/shard_{n}_text_document\n")).collect();
    let weights = "*w, ".repeat(9_999);
    let lines = format!("train_data_paths:\n{paths}train_data_weights: [&w 0.5, {weights}]");
    load(&lines, &Sources { data: Vec::new(), ..flags("") }).unwrap().run().unwrap();
}

#[test]
fn a_huge_key_or_value_gets_a_short_message() {
    let huge = "x".repeat(100_000);
    let results = [
        parse(&format!("? {huge}\n: 1")).and_then(|config| config.run()),
        load("", &flags(&format!("{huge}=1"))).and_then(|config| config.run()),
        load("", &flags(&format!("seed={}", huge.repeat(50)))).and_then(|config| config.run()),
    ];
    for (result, cause) in results.into_iter().zip(["unknown key", "unknown key", "4 MiB"]) {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause) && message.len() < 300, "{message}");
    }
}
