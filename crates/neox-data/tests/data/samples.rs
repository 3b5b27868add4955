use std::ops::Range;
use std::sync::Arc;

use neox_data::{Corpus, Fields, MicroBatches, Result, SampleOrder, Samples};
use serde_json::{from_value, json};

use crate::support::{Scratch, U16, assert_refused};

fn order(wanted: u64, seq_length: usize) -> SampleOrder {
    SampleOrder::packed(wanted, seq_length, 1234, 1000)
}

/// Samples over documents of these lengths, whose tokens count up from 0.
fn samples(lengths: &[usize], documents: Range<usize>, order: SampleOrder) -> Result<Samples> {
    let mut ids = 0..;
    let all: Vec<Vec<i64>> = lengths.iter().map(|&len| ids.by_ref().take(len).collect()).collect();
    let scratch = Scratch::new();
    let corpus = Corpus::open(&scratch.pair("c", U16, &all))?;
    let samples = Samples::new(Arc::new(corpus), documents, order);
    assert_eq!(scratch.list(""), ["c.bin", "c.idx"], "no index is cached beside the data");
    samples
}

fn refusal(lengths: &[usize], documents: Range<usize>, order: SampleOrder) -> Result<()> {
    samples(lengths, documents, order).map(drop)
}

#[test]
fn every_sample_matches_a_numpy_reference() {
    let cases: Vec<serde_json::Value> =
        serde_json::from_str(include_str!("fixtures/sample_order.json")).unwrap();
    assert_eq!(cases.len(), 3);
    for case in cases {
        let lengths: Vec<usize> = from_value(case["lengths"].clone()).unwrap();
        let [start, end, wanted, seq_length, seed] =
            ["start", "end", "wanted", "seq_length", "seed"].map(|key| case[key].as_u64().unwrap());
        let order = SampleOrder { seed: seed as u32, ..order(wanted, seq_length as usize) };
        let samples = samples(&lengths, start as usize..end as usize, order).unwrap();
        let all: Vec<_> =
            (0..samples.len()).map(|index| samples.get(index).unwrap().tokens).collect();
        assert_eq!(json!(all), case["samples"]);
    }
}

#[test]
fn batches_drop_the_remainder_and_repeat() {
    let batches = |size| MicroBatches::new(samples(&[25], 0..1, order(8, 2))?, size, 1);
    let fours = batches(4).unwrap();
    let samples = fours.samples();
    assert_eq!((samples.len(), fours.period()), (11, 2));
    for (index, range) in [(0, 0..4), (1, 4..8), (2, 0..4), (u64::MAX, 4..8)] {
        let run: Vec<_> = range.flat_map(|at| samples.get(at).unwrap().tokens).collect();
        assert_eq!(fours.get(index).unwrap().tokens, run);
    }
    assert_refused(samples.get(11), &["no sample 11", "has 11"]);
    assert_refused(batches(0).map(drop), &["batch of 0"]);
    assert_refused(batches(usize::MAX).map(drop), &["has 11"]);
}

#[test]
fn the_wanted_count_is_served_where_upstreams_length_is_one_short() {
    let batches =
        |size| MicroBatches::new(samples(&[9], 0..1, order(4, 2)).unwrap(), size, 1).unwrap();
    let whole = batches(4);
    assert_eq!(whole.samples().len(), 3);
    let batch = whole.get(5).unwrap().tokens;
    let mut windows: Vec<_> = batch.chunks(3).collect();
    assert_eq!(windows[3], whole.samples().get(3).unwrap().tokens);
    windows.sort();
    assert_eq!(windows, [[0, 1, 2], [2, 3, 4], [4, 5, 6], [6, 7, 8]]);
    // Two batches are wanted and upstream's loader has one, which it repeats.
    assert_eq!(batches(2).period(), 1);
}

#[test]
fn a_range_shorter_than_a_sample_is_repeated() {
    let samples = samples(&[5, 2], 1..2, order(1, 4)).unwrap();
    assert!(samples.is_empty());
    assert_eq!(MicroBatches::new(samples, 1, 1).unwrap().get(0).unwrap().tokens, [5, 6, 5, 6, 5]);
}

#[test]
fn a_corpus_shorter_than_a_sample_has_its_own_error_under_the_name_it_was_given() {
    let scratch = Scratch::new();
    scratch.write("note.txt", "abc");
    let corpus = Arc::new(scratch.load(&["note.txt"], &Fields::default()).unwrap());
    let samples = |seq_length| Samples::new(corpus.clone(), 0..1, order(1, seq_length));
    assert_eq!(samples(3).unwrap().get(0).unwrap().tokens, [97, 98, 99, 0]);
    assert_refused(samples(4).map(drop), &["note.txt: its 4 tokens", "one sample of 5"]);
}

#[test]
fn a_full_run_of_the_125m_model_fits_over_a_small_corpus() {
    let samples = samples(&[1000, 2000], 0..1, order(1_280_000, 2048)).unwrap();
    assert_eq!(samples.len(), 1_279_999);
    let last = samples.get(1_279_999).unwrap().tokens;
    assert_eq!(last, (0..2049).map(|step| (last[0] + step) % 1000).collect::<Vec<_>>());
}

#[test]
fn the_size_of_an_order_is_known_before_it_is_drawn() {
    // A million windows of 400 tokens take 200,000,001 documents of 2.
    let bytes = samples(&[2, 999], 0..1, order(1_000_000, 400)).unwrap().bytes();
    assert_eq!(bytes, 4 * (200_000_001 + 1_000_000) + 200_000_000 / 64 * 8);
}

#[test]
fn a_token_beyond_the_vocabulary_names_its_file_and_document() {
    let with = |vocab_size| {
        samples(&[5, 3], 1..2, SampleOrder { vocab_size, ..order(1, 2) }).unwrap().get(0)
    };
    assert_eq!(with(8).unwrap().tokens, [5, 6, 7]);
    assert_refused(with(7), &["c.bin", "document 1 holds token id 7", "has 7 entries"]);
}

#[test]
fn an_empty_range_is_refused() {
    let error = refusal(&[5, 3], 2..2, order(1, 2));
    assert_refused(error, &["gets none of the 2 documents"]);
}

#[test]
fn absurd_requests_are_refused_without_an_allocation() {
    assert_refused(refusal(&[5], 0..2, order(1, 2)), &["0..2", "there are 1"]);
    assert_refused(refusal(&[5, 0], 1..2, order(1, 2)), &["no tokens"]);
    assert_refused(refusal(&[5], 0..1, order(1, 0)), &["seq_length is 0"]);
    assert_refused(refusal(&[5], 0..1, order(1, usize::MAX)), &["seq_length"]);
    assert_refused(refusal(&[5], 0..1, order(u64::MAX, 4)), &["train_iters"]);
    assert_refused(refusal(&[1, 2048], 0..1, order(1 << 20, 2048)), &["2147483649 epochs"]);
    let long = samples(&[1000, 1 << 20], 0..1, order(300, 1 << 20)).unwrap();
    assert_refused(MicroBatches::new(long, 300, 1).map(drop), &["over the limit"]);
}
