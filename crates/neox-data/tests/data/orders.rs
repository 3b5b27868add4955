//! Blends, label masks and the packings of whole documents.

use std::sync::Arc;

use neox_data::{
    Corpus, MicroBatches, Misfits, Packing, Sample, SampleOrder, Samples, weights_by_documents,
};
use serde_json::{Value, from_value};

use crate::support::{I32, Scratch, U16, assert_refused};

const OVERFLOW: Packing = Packing::Whole { fill: true, chop: true };
const UNPACKED: Packing = Packing::Whole { fill: false, chop: true };

/// A document's length, and how many of its first tokens the labels mask.
type Shape = (usize, usize);

/// Documents whose tokens count up from `first`.
fn corpus(shapes: &[Shape], first: i64, labelled: bool) -> Arc<Corpus> {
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

fn order(wanted: Option<u64>, seq_length: usize, packing: Packing) -> SampleOrder {
    SampleOrder { wanted, packing, ..SampleOrder::packed(0, seq_length, 1234, 10_000) }
}

fn all(samples: &Samples, count: u64) -> Vec<Sample> {
    (0..count).map(|index| samples.get(index).unwrap()).collect()
}

/// The targets that the loss counts, in rising order.
fn counted(samples: &[Sample]) -> Vec<u32> {
    let pairs = samples.iter().flat_map(|sample| sample.tokens[1..].iter().zip(&sample.counted));
    let mut targets: Vec<_> = pairs.filter_map(|(&id, &counted)| counted.then_some(id)).collect();
    targets.sort_unstable();
    targets
}

fn blend_of(case: &Value) -> Samples {
    let shapes: Vec<Vec<Shape>> = from_value(case["sources"].clone()).unwrap();
    let weights = match case["alpha"].as_f64() {
        Some(alpha) => {
            weights_by_documents(&shapes.iter().map(Vec::len).collect::<Vec<_>>(), alpha)
        }
        None => from_value(case["weights"].clone()).unwrap(),
    };
    let corpora = shapes
        .iter()
        .zip(0..)
        .map(|(shapes, i)| corpus(shapes, 1 + 200 * i, case["labels"] == true));
    let packing = match case["pack_impl"].as_str().unwrap() {
        "packed" => Packing::Stream,
        name => Packing::Whole { fill: name != "unpacked", chop: case["allow_chopped"] == true },
    };
    let seq_length = case["seq_length"].as_u64().unwrap() as usize;
    let seed = case["seed"].as_u64().unwrap() as u32;
    let order = SampleOrder { seed, ..order(case["wanted"].as_u64(), seq_length, packing) };
    Samples::blend(&corpora.zip(weights).collect::<Vec<_>>(), order).unwrap()
}

#[test]
fn samples_and_masks_are_those_that_gpt_neoxs_own_code_gives() {
    let cases: Vec<Value> =
        serde_json::from_str(include_str!("fixtures/upstream_orders.json")).unwrap();
    assert_eq!(cases.len(), 11);
    for (number, case) in cases.iter().enumerate() {
        let samples = blend_of(case);
        assert_eq!(samples.len(), case["len"], "case {number}");
        for (index, theirs) in case["samples"].as_object().unwrap() {
            let tokens: Vec<u32> = from_value(theirs["text"].clone()).unwrap();
            // Without labels upstream counts its padding too, which is token 0.
            let labels = theirs.get("label").unwrap_or(&theirs["text"]).as_array().unwrap();
            let counted = labels[1..].iter().map(|label| label.as_i64().unwrap() > 0).collect();
            let ours = samples.get(index.parse().unwrap()).unwrap();
            assert_eq!(ours, Sample { tokens, counted }, "case {number}, sample {index}");
        }
    }
}

#[test]
fn whole_documents_come_from_their_own_part_of_a_split() {
    for packing in [OVERFLOW, UNPACKED] {
        let samples =
            Samples::new(corpus(&[(3, 0); 4], 1, false), 2..4, order(Some(6), 2, packing));
        let mut targets = counted(&all(&samples.unwrap(), 6));
        targets.dedup();
        assert_eq!(targets, [8, 9, 11, 12]);
    }
}

#[test]
fn an_epoch_of_whole_documents_counts_each_completion_once() {
    let shapes = [(3, 1), (2, 1), (9, 1), (4, 4), (2, 1), (3, 2)];
    for fill in [true, false] {
        let order = order(None, 5, Packing::Whole { fill, chop: false });
        let samples = Samples::new(corpus(&shapes, 1, true), 0..6, order).unwrap();
        assert_eq!(counted(&all(&samples, samples.len())), [2, 3, 5, 20, 23]);
        assert_eq!(samples.misfits(), Misfits { chopped: 0, left_out: 2 });
    }
}

#[test]
fn an_epoch_of_a_blend_has_each_sample_once_whatever_the_sizes() {
    let sources = [(corpus(&[(2, 1); 7], 1, true), 1.0), (corpus(&[(2, 1); 2], 101, true), 1.0)];
    let samples = Samples::blend(&sources, order(None, 2, UNPACKED)).unwrap();
    assert_eq!(counted(&all(&samples, samples.len())), [2, 4, 6, 8, 10, 12, 14, 102, 104]);
}

#[test]
fn a_corpus_of_weight_zero_gives_nothing() {
    let sources = [(corpus(&[(50, 0)], 1, false), 0.0), (corpus(&[(50, 0)], 101, false), 1.0)];
    let samples = Samples::blend(&sources, order(Some(30), 2, Packing::Stream)).unwrap();
    assert!(counted(&all(&samples, 30))[0] > 100);
}

#[test]
fn the_target_after_the_end_of_a_document_can_be_masked() {
    let order = SampleOrder { mask_after: Some(3), ..order(Some(1), 4, Packing::Stream) };
    let samples = Samples::new(corpus(&[(5, 0)], 1, false), 0..1, order).unwrap();
    assert_eq!(counted(&all(&samples, 1)), [2, 3, 5]);
}

#[test]
fn micro_batches_without_a_target_are_left_out_and_the_rest_keep_their_order() {
    let samples =
        Samples::new(corpus(&[(41, 30)], 1, true), 0..1, order(Some(8), 2, Packing::Stream));
    let batches = MicroBatches::new(samples.unwrap(), 1).unwrap();
    let mut expected = all(batches.samples(), 19);
    expected.retain(|sample| sample.counted.contains(&true));
    assert!((5..=6).contains(&expected.len()));
    assert_eq!(batches.left_out(), 19 - expected.len() as u64);
    assert_eq!(
        (0..batches.period()).map(|at| batches.get(at).unwrap()).collect::<Vec<_>>(),
        expected
    );
}

#[test]
fn data_with_nothing_to_train_on_is_refused() {
    let masked =
        |packing| Samples::new(corpus(&[(9, 9)], 1, true), 0..1, order(Some(4), 2, packing));
    assert_refused(masked(UNPACKED).map(drop), &["none of the 1 documents", "seq_length"]);
    let batches = MicroBatches::new(masked(Packing::Stream).unwrap(), 2);
    assert_refused(batches.map(drop), &["count no token"]);
    let huge = Samples::new(corpus(&[(9, 0)], 1, false), 0..1, order(Some(u64::MAX), 2, OVERFLOW));
    assert_refused(huge.map(drop), &["over the limit"]);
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
