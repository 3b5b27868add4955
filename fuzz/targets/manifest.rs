//! Any bytes as a checkpoint's manifest, with the checksum that they need to be read at all.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = neox_store::check_manifest(input);
});
