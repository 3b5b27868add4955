//! Any text as a config, and what follows each zero byte as an argument of `--set`.

#![no_main]

#[path = "../../crates/neox-config/tests/config/invariants.rs"]
mod invariants;

libfuzzer_sys::fuzz_target!(|input: &str| {
    let mut parts = input.split('\0');
    let text = parts.next().unwrap_or_default();
    invariants::check(text, parts.map(str::to_owned).collect());
});
