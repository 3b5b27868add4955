//! What corpora cost the process. These measure or limit all of it, so they are a program apart.

#![cfg(target_os = "linux")]

#[expect(dead_code, reason = "shared with the other tests")]
#[path = "data/support.rs"]
mod support;

use std::fs;
use std::sync::Arc;

use neox_data::{Corpus, SampleOrder, Samples};
use rlimit::Resource;

use support::{Scratch, U16, index};

fn resident_kib() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// One test, as the limit must be low before the first pair is opened.
#[test]
fn a_blend_may_pass_the_usual_limit_on_files_and_reading_leaves_nothing_resident() {
    Resource::NOFILE.set(64, Resource::NOFILE.get_hard().unwrap()).unwrap();
    let scratch = Scratch::new();
    let small = scratch.pair("small", U16, &[vec![7]]);
    let blend: Vec<_> = (0..200).map(|_| Corpus::open(&small).unwrap()).collect();
    assert_eq!(blend[199].document(0).unwrap(), [7]);

    scratch.write("large.idx", index(U16, &[1 << 17; 1024]));
    fs::File::create(scratch.path("large.bin")).unwrap().set_len(256 << 20).unwrap();
    let corpus = Arc::new(Corpus::open(&scratch.path("large")).unwrap());
    let before = resident_kib();
    let samples = Samples::new(corpus, 0..1024, SampleOrder::packed(4000, 64, 1, 1)).unwrap();
    for index in 0..4000 {
        assert_eq!(samples.get(index).unwrap().tokens.len(), 65);
    }
    // A mapped file would keep a page of 4 KiB for each sample, and the whole order takes 8 MiB.
    let growth = resident_kib().saturating_sub(before);
    assert!(growth < 4000, "{growth} KiB");
}
