//! Streams and their blends, label masks, and the windows of `eval`.

use std::sync::Arc;

use neox_data::{Corpus, Packing, Sample, SampleOrder, Samples, weights_by_documents};
use serde_json::{Value, from_value};

use crate::support::{I32, Scratch, U16, assert_refused};

/// A document's length, and how many of its first tokens the labels mask.
type Shape = (usize, usize);

/// Documents whose tokens count up from `first`.
pub fn corpus(shapes: &[Shape], first: i64, labelled: bool) -> Arc<Corpus> {
    let mut ids = first..;
    let tokens: Vec<Vec<_>> =
        shapes.iter().map(|&(len, _)| ids.by_ref().take(len).collect()).collect();
    let mut labels = tokens.clone();
    labels.iter_mut().zip(shapes).for_each(|(labels, &(_, masked))| labels[..masked].fill(-100));
    let scratch = Scratch::new();
    let corpus = Corpus::open(&scratch.pair("tokens", U16, &tokens)).unwrap();
    let labels = scratch.pair("labels", I32, &labels);
    Arc::new(if labelled { corpus.with_labels(&labels).unwrap() } else { corpus })
}

pub fn order(wanted: Option<u64>, seq_length: usize, packing: Packing) -> SampleOrder {
    SampleOrder { wanted, packing, ..SampleOrder::packed(0, seq_length, 1234, 10_000) }
}

pub fn all(samples: &Samples, count: u64) -> Vec<Sample> {
    (0..count).map(|index| samples.get(index).unwrap()).collect()
}

/// The targets that the loss counts, in rising order.
pub fn counted(samples: &[Sample]) -> Vec<u32> {
    let pairs = samples.iter().flat_map(|sample| sample.tokens[1..].iter().zip(&sample.counted));
    let mut targets: Vec<_> = pairs.filter_map(|(&id, &counted)| counted.then_some(id)).collect();
    targets.sort_unstable();
    targets
}

fn blend_of(case: &Value) -> Samples {
    let lengths: Vec<Vec<usize>> = from_value(case["sources"].clone()).unwrap();
    let weights = match case["alpha"].as_f64() {
        Some(alpha) => {
            weights_by_documents(&lengths.iter().map(Vec::len).collect::<Vec<_>>(), alpha)
        }
        None => from_value(case["weights"].clone()).unwrap(),
    };
    let corpora = lengths.iter().zip(0..).map(|(lengths, i)| {
        corpus(&lengths.iter().map(|&length| (length, 0)).collect::<Vec<_>>(), 1 + 200 * i, false)
    });
    let seq_length = case["seq_length"].as_u64().unwrap() as usize;
    let seed = case["seed"].as_u64().unwrap() as u32;
    let order = SampleOrder { seed, ..order(case["wanted"].as_u64(), seq_length, Packing::Packed) };
    Samples::blend(&corpora.zip(weights).collect::<Vec<_>>(), order).unwrap()
}

#[test]
fn streams_are_those_that_gpt_neoxs_own_code_gives() {
    let cases: Vec<Value> =
        serde_json::from_str(include_str!("fixtures/upstream_orders.json")).unwrap();
    assert_eq!(cases.len(), 5);
    for (number, case) in cases.iter().enumerate() {
        let samples = blend_of(case);
        assert_eq!(samples.len(), case["len"], "case {number}");
        // From the last, so that a blend's far positions are found before its near ones.
        for (index, theirs) in case["samples"].as_object().unwrap().iter().rev() {
            let tokens: Vec<u32> = from_value(theirs.clone()).unwrap();
            let expected = Sample { tokens, counted: vec![true; 3], positions: vec![0, 1, 2, 3] };
            let ours = samples.get(index.parse().unwrap()).unwrap();
            assert_eq!(ours, expected, "case {number}, sample {index}");
        }
    }
}

#[test]
fn a_corpus_of_weight_zero_gives_nothing() {
    let sources = [(corpus(&[(50, 0)], 1, false), 0.0), (corpus(&[(50, 0)], 101, false), 1.0)];
    let samples = Samples::blend(&sources, order(Some(30), 2, Packing::Packed)).unwrap();
    assert!(counted(&all(&samples, 30))[0] > 100);
}

#[test]
fn the_target_after_the_end_of_a_document_can_be_masked() {
    let order = SampleOrder { mask_after: Some(3), ..order(Some(1), 4, Packing::Packed) };
    let samples = Samples::new(corpus(&[(5, 0)], 1, false), 0..1, order).unwrap();
    assert_eq!(counted(&all(&samples, 1)), [2, 3, 5]);
}

#[test]
fn labels_that_belong_to_other_tokens_are_refused() {
    let scratch = Scratch::new();
    let tokens = scratch.pair("t", U16, &[vec![1, 2], vec![3]]);
    let with =
        |labels: &[Vec<i64>]| Corpus::open(&tokens)?.with_labels(&scratch.pair("l", I32, labels));
    assert_refused(with(&[vec![1, 2]]), &["have 1 documents", "has 2"]);
    assert_refused(with(&[vec![1], vec![2, 3]]), &["have 1 tokens in document 0", "has 2"]);
    let shifted = with(&[vec![2, 3], vec![-100]]).unwrap();
    assert_refused(shifted.document(0), &["l.bin", "label 2 for token 1"]);
}

#[test]
fn windows_make_every_token_but_the_first_a_target_once() {
    let corpus = corpus(&[(3, 0), (0, 0), (1, 0), (4, 2)], 1, true);
    let windows: Vec<_> = corpus.windows(3, 9).unwrap().map(Result::unwrap).collect();
    let tokens: Vec<_> = windows.iter().map(|window| &window.tokens[..]).collect();
    assert_eq!(tokens, [&[1, 2, 3, 4][..], &[4, 5, 6, 7], &[7, 8]]);
    assert_eq!(counted(&windows), [2, 3, 4, 7, 8]);
    assert_eq!(corpus.windows(7, 9).unwrap().len(), 1);
}
