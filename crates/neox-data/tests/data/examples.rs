//! Examples are whole and apart, and an epoch has each of them once.

use neox_data::{MicroBatches, Misfits, Overlong, Packing, SampleOrder, Samples};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::orders::{all, corpus, counted, order};
use crate::support::assert_refused;

const PACKINGS: [Packing; 3] = [Packing::Packed, Packing::UntilOverflow, Packing::Unpacked];

/// The counted targets of a step, each with the position of its input, in the order of the batches.
fn targets(batches: &MicroBatches, step: u64, accumulation: u64) -> Vec<(u32, u32)> {
    let mut targets = Vec::new();
    for index in step * accumulation..(step + 1) * accumulation {
        let batch = batches.get(index).unwrap();
        let ids = batch.tokens.chunks(batch.length + 1).flat_map(|sample| &sample[1..]);
        let all = ids.copied().zip(batch.positions).zip(batch.counted);
        targets.extend(all.filter_map(|(target, counts)| counts.then_some(target)));
    }
    targets
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn each_epoch_counts_every_completion_once_at_its_own_position(
        parts in vec((1..6usize, 1..6usize), 1..40),
        packing in prop::sample::select(&PACKINGS[..]),
        (seq_length, micro, accumulation) in (9..30usize, 1..5usize, 1..4usize),
        wanted in prop::option::of(1..100u64),
    ) {
        let shapes: Vec<_> = parts.iter().map(|&(prompt, rest)| (prompt + rest, prompt)).collect();
        let (mut expected, mut first) = (Vec::new(), 1);
        for &(length, prompt) in &shapes {
            expected.extend((prompt as u32..length as u32).map(|at| (first + at, at - 1)));
            first += length as u32;
        }
        let batches = |micro, accumulation| {
            let order = order(wanted, seq_length, packing);
            let samples = Samples::new(corpus(&shapes, 1, true), 0..shapes.len(), order).unwrap();
            MicroBatches::new(samples, micro, accumulation).unwrap()
        };
        let (divided, whole) = (batches(micro, accumulation), batches(micro * accumulation, 1));
        let steps = divided.steps_in(1);
        prop_assert_eq!(divided.steps_in(7), 7 * steps);
        for epoch in [0, 1, 1 << 40] {
            let mut found = Vec::new();
            for step in epoch * steps..(epoch + 1) * steps {
                let own = targets(&divided, step, accumulation as u64);
                prop_assert!(!own.is_empty() && own == targets(&whole, step, 1));
                found.extend(own);
            }
            found.sort_unstable();
            prop_assert_eq!(&found, &expected);
        }
    }
}

#[test]
fn every_epoch_has_an_order_and_neighbours_of_its_own() {
    for packing in PACKINGS {
        let samples = Samples::new(corpus(&[(2, 1); 15], 1, true), 0..15, order(None, 5, packing));
        let samples = samples.unwrap();
        let ten = all(&samples, 10 * samples.len());
        let mut epochs: Vec<Vec<_>> = ten
            .chunks(samples.len() as usize)
            .map(|epoch| epoch.iter().map(|sample| counted(std::slice::from_ref(sample))).collect())
            .collect();
        if packing != Packing::Unpacked {
            epochs.iter_mut().for_each(|epoch| epoch.sort());
        }
        epochs.sort();
        epochs.dedup();
        assert_eq!(epochs.len(), 10, "{packing:?}");
    }
}

#[test]
fn packing_leaves_little_padding_and_a_batch_has_no_more_than_it_needs() {
    let shapes: Vec<_> = (0..300).map(|at| (10 + at * at % 31, 3)).collect();
    let (corpus, order) = (corpus(&shapes, 1, true), |packing| order(None, 256, packing));
    let packed = Samples::new(corpus.clone(), 0..300, order(Packing::Packed)).unwrap();
    assert!(packed.len() <= corpus.tokens().div_ceil(257) + 1, "{} samples", packed.len());
    let apart = Samples::new(corpus, 0..300, order(Packing::Unpacked)).unwrap();
    assert!(MicroBatches::new(apart, 4, 1).unwrap().get(0).unwrap().length <= 40);
}

#[test]
fn the_order_of_examples_does_not_grow_with_the_run() {
    let sources = [(corpus(&[(3, 1); 9], 1, true), 1.0), (corpus(&[(3, 1); 2], 101, true), 3.0)];
    let bytes = |count, wanted| {
        let samples = Samples::blend(&sources[..count], order(Some(wanted), 4, Packing::Packed));
        let batches = MicroBatches::new(samples.unwrap(), 2, 1).unwrap();
        assert!(batches.get(0).unwrap().counted.contains(&true));
        batches.samples().bytes()
    };
    assert_eq!(bytes(1, 1 << 50), bytes(1, 10));
    // A blend marks its place as it goes, in 16 bytes for 1,024 samples.
    assert_eq!(bytes(2, 1 << 50), bytes(2, 10) + (1 << 44));
}

#[test]
fn examples_come_from_their_own_part_of_a_split() {
    for packing in [Packing::UntilOverflow, Packing::Unpacked] {
        let samples =
            Samples::new(corpus(&[(3, 0); 4], 1, false), 2..4, order(Some(6), 2, packing));
        let mut targets = counted(&all(&samples.unwrap(), 6));
        targets.dedup();
        assert_eq!(targets, [8, 9, 11, 12]);
    }
}

#[test]
fn an_example_that_does_not_fit_is_refused_unless_its_fate_is_named() {
    let shapes = [(3, 1), (6, 5), (9, 1), (4, 4), (8, 7)];
    let samples = |overlong| {
        let order = SampleOrder { overlong, ..order(None, 5, Packing::Packed) };
        Samples::new(corpus(&shapes, 1, true), 0..5, order)
    };
    let words = ["2 examples are longer than 5", "example 3", "needs 8"];
    assert_refused(samples(Overlong::Refuse).map(drop), &words);
    for (overlong, targets, chopped, left_out) in [
        (Overlong::Cut, &[2, 3, 9, 11, 12, 13, 14, 15][..], 1, 2),
        (Overlong::LeaveOut, &[2, 3, 9], 0, 3),
    ] {
        let samples = samples(overlong).unwrap();
        assert_eq!(counted(&all(&samples, samples.len())), targets);
        assert_eq!(samples.misfits(), Misfits { chopped, left_out });
    }
}

#[test]
fn an_epoch_of_a_blend_has_each_example_once_whatever_the_sizes() {
    let sources = [(corpus(&[(2, 1); 7], 1, true), 1.0), (corpus(&[(2, 1); 2], 101, true), 1.0)];
    let samples = Samples::blend(&sources, order(None, 2, Packing::Unpacked)).unwrap();
    let two = all(&samples, 18);
    assert_ne!(two[..9], two[9..]);
    for epoch in two.chunks(9) {
        assert_eq!(counted(epoch), [2, 4, 6, 8, 10, 12, 14, 102, 104]);
    }
}

#[test]
fn examples_stay_whole_in_a_blend_with_a_stream() {
    let sources = [(corpus(&[(3, 1); 4], 1, true), 1.0), (corpus(&[(50, 0)], 101, false), 1.0)];
    for wanted in [Some(12), None] {
        let samples = Samples::blend(&sources, order(wanted, 6, Packing::Packed)).unwrap();
        let mut kinds: Vec<_> = all(&samples, 12).into_iter().map(|it| it.positions).collect();
        kinds.sort();
        kinds.dedup();
        assert_eq!(kinds, [&[0, 1, 2, 0, 1, 2][..], &[0, 1, 2, 3, 4, 5, 6]]);
    }
}

#[test]
fn data_with_nothing_to_train_on_is_refused() {
    for packing in PACKINGS {
        let samples = Samples::new(corpus(&[(3, 3)], 1, true), 0..1, order(Some(4), 2, packing));
        assert_refused(samples.map(drop), &["none of the 1 examples"]);
    }
}
