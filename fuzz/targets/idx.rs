//! Any bytes as an `.idx`. The first gives the length of the `.bin`.

#![no_main]

#[path = "../../crates/neox-data/tests/data/invariants.rs"]
mod invariants;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&len, index)) = input.split_first() {
        // Small ids in every type, so that samples are read to their end.
        let data: Vec<u8> = (0..len).map(|at| if at % 8 == 0 { at / 2 } else { 0 }).collect();
        invariants::check(index, &data);
    }
});
