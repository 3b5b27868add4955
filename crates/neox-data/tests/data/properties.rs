//! The reader of pairs, on generated ones. The seed is fixed, so a failure comes back on every run.

use std::cell::Cell;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{self, RngSeed, TestRunner};

use crate::invariants;
use crate::support::{I32, U16, index};

const CASES: u32 = 500;

/// How many of the pairs are well formed.
fn count_whole(pairs: impl Strategy<Value = [Vec<u8>; 2]>) -> u32 {
    let mut runner = TestRunner::new(test_runner::Config {
        cases: CASES,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..test_runner::Config::default()
    });
    let whole = Cell::new(0);
    let outcome = runner.run(&pairs, |[index, data]| {
        whole.set(whole.get() + u32::from(invariants::check(&index, &data)));
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    whole.get()
}

/// An `.idx` and its `.bin`, of fewer than `documents`. Many are empty, and a few ids are negative.
fn pair(documents: usize) -> impl Strategy<Value = [Vec<u8>; 2]> {
    let id_type = select(vec![(1, 1), (2, 1), (3, 2), I32, (5, 8), U16]);
    let id = prop_oneof![50 => 0..128_i64, 1 => any::<i64>()];
    (id_type, vec(vec(id, 0..4), 0..documents)).prop_map(|(id_type, documents)| {
        let lengths: Vec<_> = documents.iter().map(|document| document.len() as i32).collect();
        let stored = |id: &i64| id.to_le_bytes().into_iter().take(id_type.1);
        [index(id_type, &lengths), documents.iter().flatten().flat_map(stored).collect()]
    })
}

#[test]
fn any_documents_in_any_type_read_back() {
    assert_eq!(count_whole(prop_oneof![pair(5), pair(200)]), CASES);
}

#[test]
fn a_pair_with_any_edit_is_read_as_it_stands_or_refused_by_name() {
    let edges = [0, 1, -1, i32::MAX.into(), 1 << 32, 1 << 61, i64::MAX, i64::MIN];
    let written = prop_oneof![
        vec(any::<u8>(), 1..3),
        select(edges.to_vec()).prop_map(|edge: i64| edge.to_le_bytes().to_vec()),
    ];
    let edit = (prop::bool::weighted(0.2), any::<Index>(), written, prop::bool::weighted(0.8));
    let edited = (pair(6), vec(edit, 1..3)).prop_map(|(mut files, edits)| {
        for (in_data, at, written, overwrites) in edits {
            let file = &mut files[usize::from(in_data)];
            let start = at.index(file.len() + 1);
            let end = if overwrites { start + written.len() } else { usize::MAX };
            file.splice(start..file.len().min(end), written);
        }
        files
    });
    let whole = count_whole(edited);
    assert!((CASES / 20..CASES / 2).contains(&whole), "{whole} of the pairs were well formed");
}
