//! Compiles every kernel for NVIDIA's cards without one, and fails if any needs local memory.
//!
//! A file of kernels ends in a [`check!`] that calls its own launch code on a [`Gpu`], which only
//! records what is launched. So the kernels are specialised by the code that does it on a card.

mod assemble;
mod gpu;
mod recorder;
mod source;
mod tests;

use std::collections::HashSet;
use std::path::Path;

use assemble::assemble;
pub use gpu::{Gpu, chosen_architectures};

/// Defines the test that assembles the kernels of the file that it is in. The closure runs once
/// for each [`Gpu`], and must launch each of those kernels.
macro_rules! check {
    ($launch:expr) => {
        #[test]
        #[ignore = "needs ptxas"]
        fn ptxas_finds_no_spills() {
            #[allow(unused_imports, reason = "some files have it already")]
            use burn::tensor::DType;
            use $crate::ptx::{chosen_architectures, faults, may_spill, source_file};

            let file = source_file(file!());
            let faults = faults(&file, &chosen_architectures(), may_spill(), $launch);
            assert!(faults.is_empty(), "{}", faults.join("\n\n"));
        }
    };
}
pub(crate) use check;
pub use source::source_file;

/// Whether a spilled register is only printed.
pub fn may_spill() -> bool {
    std::env::var_os("PTX_MAY_SPILL").is_some()
}

/// Everything that is wrong with the kernels of `file`, as `launch` specialises them. Prints the
/// registers that each takes.
pub fn faults(
    file: &Path,
    architectures: &[u32],
    may_spill: bool,
    launch: impl Fn(&Gpu),
) -> Vec<String> {
    let mut faults = Vec::new();
    let mut launched = HashSet::new();
    let mut compiled = HashSet::new();
    for gpu in Gpu::all(architectures) {
        for kernel in recorder::record(|| launch(&gpu)) {
            // Such as Burn's copy, which makes a tensor dense.
            if !kernel.name().starts_with(env!("CARGO_CRATE_NAME")) {
                continue;
            }
            let name = source::function_name(kernel.name());
            launched.insert((name, gpu.arch));
            if !compiled.insert((kernel.id(), gpu.arch)) {
                continue;
            }
            match assemble(&*kernel, gpu.arch) {
                Ok(usage) if usage.is_acceptable(may_spill) => println!("{name} on {gpu}: {usage}"),
                Ok(usage) => {
                    let variant = kernel.id().to_string();
                    let variant = variant.split_whitespace().collect::<Vec<_>>().join(" ");
                    faults.push(format!("{name} on {gpu} spills: {usage}\n{variant}"));
                }
                Err(error) => faults.push(format!("{name} on {gpu} does not compile: {error}")),
            }
        }
    }
    for name in source::kernels(file) {
        for &arch in architectures {
            if !launched.contains(&(name.as_str(), arch)) {
                faults.push(format!("{name} is never launched on sm_{arch}"));
            }
        }
    }
    faults
}
